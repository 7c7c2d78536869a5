/*
 * Event channels. The descriptor is a datagram socket connected to itself: one descriptor that the
 * program can poll, that a waiter can peek at under the kernel's own rules for O_NONBLOCK, signals
 * and cancellation, and that we can empty without blocking.
 */
#include <fcntl.h>
#include <stdlib.h>

#include "common/util/sys.h"
#include "common/util/unix.h"
#include "device/cm/internal.h"
#include "device/verbs/publish.h"

#define READER_GRACE (100 * UTIL_MS)

struct queued {
    struct util_list channel_node, id_node;
    struct cm_id *id, *child;
    struct cm_group *group;
    struct cm_event event;
};

/* A fresh byte for each change wakes the next waiter, and gives epoll an edge. */
static void update_signal(struct cm_channel *channel)
{
    char byte = 0;
    bool was = channel->signalled;

    if (channel->fd < 0)
        return;
    if (!util_list_empty(&channel->events))
        channel->shown->oldest =
            (uint16_t)util_list_first(&channel->events, struct queued, channel_node)->event.type;
    channel->signalled =
        !util_list_empty(&channel->events) && util_send(channel->fd, &byte, 1, MSG_DONTWAIT) == 1;
    if (was)
        util_recv(channel->fd, &byte, 1, MSG_DONTWAIT);
}

int cm_channel_open(struct cm *cm, struct cm_channel *channel, int flags)
{
    int fd = util_unix_loop(flags);

    if (fd < 0)
        return fd;
    *channel = (struct cm_channel){.cm = cm, .fd = fd};
    channel->shown = snapshot_add_channel(verbs_snapshot(), SNAPSHOT_CM_EVENTS, fd);
    util_list_init(&channel->events);
    util_list_init(&channel->ids);
    return 0;
}

void cm_channel_close(struct cm_channel *channel)
{
    channel->fd = -1;
    while (!util_list_empty(&channel->ids))
        cm_destroy(util_list_first(&channel->ids, struct cm_id, channel_node));
    verbs_unpublish(&channel->shown->block);
}

int cm_queue(struct cm_id *id, const struct cm_event *event, struct cm_id *child,
             struct cm_group *group)
{
    struct queued *queued = malloc(sizeof(*queued));

    if (!queued)
        return -ENOMEM;
    *queued = (struct queued){.id = id, .child = child, .group = group, .event = *event};
    queued->event.datagram = cm_is_datagram(id);
    util_list_append(&id->events, &queued->id_node);
    util_list_append(&id->channel->events, &queued->channel_node);
    id->channel->shown->unread++;
    update_signal(id->channel);
    return 0;
}

int cm_write_event(struct cm_id *id, unsigned type, int status, uint64_t argument)
{
    struct cm_event event = {.type = type,
                             .status = status,
                             .cookie = id->cookie,
                             .handle = id->handle,
                             .argument = argument};

    if (type != CM_EVENT_USER && type != CM_EVENT_INTERNAL)
        return cm_refuse(id, EINVAL, "rdma_write_cm_event: event %u is not a program's to write",
                         type);
    if (!id->cookie)
        return cm_wrong_state(id, "rdma_write_cm_event", "an id that was created or accepted");
    return cm_queue(id, &event, NULL, NULL);
}

static void discard(struct queued *queued)
{
    queued->id->channel->shown->unread--;
    util_list_remove(&queued->channel_node);
    util_list_remove(&queued->id_node);
    free(queued);
}

bool cm_channel_blocks(const struct cm_channel *channel)
{
    return !(util_syscall(SYS_fcntl, channel->fd, F_GETFL, 0, 0, 0) & O_NONBLOCK);
}

/*
 * rping's main thread closes the channel as soon as its event thread has acknowledged the
 * DISCONNECTED, and rping fails unless that thread is back in rdma_get_cm_event by then.
 */
bool cm_channel_awaits_reader(const struct cm_channel *channel)
{
    pid_t reader = channel->disconnect_reader;

    return reader && reader != gettid() &&
           engine_now(channel->cm->engine) - channel->disconnect_time < READER_GRACE &&
           cm_channel_blocks(channel) && util_syscall(SYS_tgkill, getpid(), reader, 0, 0, 0) == 0;
}

bool cm_channel_read(struct cm_channel *channel, struct cm_event *event)
{
    channel->disconnect_reader = 0;
    if (util_list_empty(&channel->events))
        return false;
    struct queued *queued = util_list_first(&channel->events, struct queued, channel_node);
    struct cm_id *id = queued->id, *child = queued->child;

    *event = queued->event;
    if (event->type == CM_EVENT_DISCONNECTED) {
        channel->disconnect_reader = gettid();
        channel->disconnect_time = engine_now(channel->cm->engine);
    }
    id->shown->events.read = ++id->events_read;
    channel->shown->read++;
    if (queued->group)
        queued->group->events_read++;
    discard(queued);
    update_signal(channel);
    if (child) {
        cm_migrate(child, channel);
        id->requests--;
    }
    return true;
}

void cm_drop_events(struct cm_id *id, const struct cm_group *group)
{
    if (util_list_empty(&id->events))
        return;
    util_list_for_each (queued, &id->events, struct queued, id_node) {
        if (group && queued->group != group)
            continue;
        if (queued->child)
            cm_destroy(queued->child);
        discard(queued);
    }
    update_signal(id->channel);
}

void cm_forget_events(struct cm_id *id)
{
    util_list_for_each (queued, &id->events, struct queued, id_node)
        free(queued);
    util_list_init(&id->events);
}

void cm_migrate(struct cm_id *id, struct cm_channel *to)
{
    struct cm_channel *from = id->channel;

    util_list_remove(&id->channel_node);
    util_list_append(&to->ids, &id->channel_node);
    id->channel = to;
    id->shown->channel = to->shown->block.id;
    if (util_list_empty(&id->events))
        return;
    util_list_for_each (queued, &id->events, struct queued, id_node) {
        util_list_remove(&queued->channel_node);
        util_list_append(&to->events, &queued->channel_node);
        from->shown->unread--;
        to->shown->unread++;
    }
    update_signal(from);
    update_signal(to);
}
