/* Multicast groups. On RoCE a group is an IP group, so joining needs nobody's consent. */
#include <errno.h>
#include <stdlib.h>
#include <verbena/wire.h>

#include "common/util/log.h"
#include "common/util/table.h"
#include "device/cm/internal.h"

static int check_joinable(const struct cm_id *id, const struct sockaddr *address)
{
    if (id->cm->handshake->over_tcp)
        return cm_refuse(id, ENOSYS, "rdma_join_multicast: iWARP has none; use --transport roce");
    if (!cm_is_datagram(id))
        return cm_refuse(id, EINVAL, "rdma_join_multicast needs a datagram id (RDMA_PS_UDP)");
    if (!cm_has_device(id) || (id->state != CM_BOUND && id->state != CM_ADDRESS_RESOLVED))
        return cm_wrong_state(id, "rdma_join_multicast",
                              "an id that is bound to a specific address, or has resolved one");
    if (address->sa_family != AF_INET && address->sa_family != AF_INET6)
        return cm_refuse(id, EINVAL, "rdma_join_multicast: family %u is neither IPv4 nor IPv6",
                         address->sa_family);
    struct in6_addr group = util_address_of(address, NULL);
    if (!cm_is_multicast(&group))
        return cm_refuse(id, EINVAL, "rdma_join_multicast: %s is not a multicast address",
                         util_address_text(&group).text);
    if (util_address_is_ipv4(&group) != util_address_is_ipv4(&id->local.address))
        return cm_refuse(id, EINVAL, "rdma_join_multicast: %s is not of the id's address family",
                         util_address_text(&group).text);
    return 0;
}

static void remove_group(struct cm_group *group)
{
    util_table_remove(&group->id->cm->groups, group->handle);
    util_list_remove(&group->node);
    free(group);
}

int cm_join(struct cm_id *id, const struct sockaddr *address, uint64_t cookie, uint32_t *handle)
{
    struct cm *cm = id->cm;
    int error = check_joinable(id, address);

    if (error)
        return error;
    struct cm_group *group = malloc(sizeof(*group));
    if (!group)
        return -ENOMEM;
    while (util_table_get(&cm->groups, ++cm->last_group))
        continue;
    *group = (struct cm_group){.id = id, .handle = cm->last_group};
    util_list_append(&id->groups, &group->node);

    struct in6_addr destination = util_address_of(address, NULL);
    struct cm_path_record path = cm_path_to(id, &destination);
    struct cm_event event = {
        .type = CM_EVENT_MULTICAST_JOIN,
        .cookie = cookie,
        .handle = group->handle,
        .parameters = {.qp_number = VERBENA_QP_MULTICAST, .qkey = CM_UDP_QKEY},
        .destination = cm_address_vector(id->device, &path),
    };
    if (util_table_put(&cm->groups, group->handle, group) || cm_queue(id, &event, NULL, group)) {
        remove_group(group);
        return -ENOMEM;
    }
    *handle = group->handle;
    return 0;
}

int cm_leave_group(struct cm_channel *channel, uint32_t handle, uint32_t *events_read)
{
    struct cm_group *group = util_table_get(&channel->cm->groups, handle);

    if (!group || group->id->channel != channel)
        return util_refuse(group ? EINVAL : ENOENT,
                           "rdma_leave_multicast: this channel has no such group");
    *events_read = group->events_read;
    cm_drop_events(group->id, group);
    remove_group(group);
    return 0;
}

void cm_leave_all(struct cm_id *id)
{
    util_list_for_each (group, &id->groups, struct cm_group, node)
        remove_group(group);
}
