/* The memory that the target may reach: the caller's registered regions, or a bounce buffer. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "storage/iser/initiator/session.h"

static bool holds(const struct iser_buffer *buffer, const struct verbena_iser_command *command)
{
    size_t offset = (uintptr_t)command->data - (uintptr_t)buffer->bytes;

    return offset < buffer->size && command->length <= buffer->size - offset;
}

static int attach(struct iser_link *link, struct iser_buffer *buffer)
{
    return buffer->region ? 0 : link->ops->register_buffer(link, buffer);
}

static void detach(struct verbena_iser_session *session, struct iser_region *region)
{
    if (region->readable.region)
        session->link->ops->deregister_buffer(&region->readable);
    if (region->writable.region)
        session->link->ops->deregister_buffer(&region->writable);
}

/* Immediate data needs only a local key, so it is no reason to give the target a right. */
static struct iser_buffer *with_access(struct iser_link *link, struct iser_region *region,
                                       enum iser_access access)
{
    struct iser_buffer *buffer = access == ISER_PEER_WRITES ? &region->writable : &region->readable;

    if (access == ISER_LOCAL)
        return buffer->region ? buffer : NULL;
    return attach(link, buffer) ? NULL : buffer;
}

/* Reports a limit or a bad address at once. The first command in each direction registers it. */
static int try_registering(struct iser_link *link, void *memory, size_t length)
{
    struct iser_buffer buffer = {.bytes = memory, .size = length, .access = ISER_LOCAL};
    int error = attach(link, &buffer);

    if (!error)
        link->ops->deregister_buffer(&buffer);
    return error;
}

void iser_regions_detach(struct verbena_iser_session *session)
{
    util_list_for_each (region, &session->regions, struct iser_region, node)
        detach(session, region);
}

const struct iser_buffer *iser_regions_map(struct verbena_iser_command *command,
                                           enum iser_access access, uint8_t **bytes)
{
    struct iser_link *link = command->session->link;

    util_list_for_each (region, &command->session->regions, struct iser_region, node) {
        const struct iser_buffer *buffer =
            holds(&region->readable, command) ? with_access(link, region, access) : NULL;

        if (buffer) {
            *bytes = command->data;
            return buffer;
        }
    }
    command->bounce = iser_link_get_buffer(link, command->length, access);
    if (!command->bounce)
        return NULL;
    *bytes = command->bounce->bytes;
    if (command->bhs[1] & ISCSI_WRITES)
        memcpy(*bytes, command->data, command->length);
    return command->bounce;
}

int verbena_iser_register(struct verbena_iser_session *session, void *memory, size_t length)
{
    if (!memory || !length)
        return iser_session_fail(session, EINVAL, "there is no memory to register");
    struct iser_region *region = calloc(1, sizeof(*region));
    if (!region)
        return iser_session_fail(session, ENOMEM, "out of memory");
    region->readable =
        (struct iser_buffer){.bytes = memory, .size = length, .access = ISER_PEER_READS};
    region->writable =
        (struct iser_buffer){.bytes = memory, .size = length, .access = ISER_PEER_WRITES};
    int error = session->state == ISER_ONLINE && session->link->rdma
                    ? try_registering(session->link, memory, length)
                    : 0;
    if (error) {
        free(region);
        return iser_session_fail(session, -error, "cannot register %zu bytes: %s%s", length,
                                 strerror(-error), error == -ENOMEM ? " (see 'ulimit -l')" : "");
    }
    util_list_append(&session->regions, &region->node);
    return 0;
}

int verbena_iser_unregister(struct verbena_iser_session *session, void *memory)
{
    util_list_for_each (region, &session->regions, struct iser_region, node) {
        if (region->readable.bytes != memory)
            continue;
        util_list_for_each (command, &session->commands, struct verbena_iser_command, member)
            if (command->state != ISER_IDLE && holds(&region->readable, command))
                return iser_session_fail(session, EBUSY, "a command in flight uses that memory");
        detach(session, region);
        util_list_remove(&region->node);
        free(region);
        return 0;
    }
    return iser_session_fail(session, ENOENT, "that memory is not registered");
}
