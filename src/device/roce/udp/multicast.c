/* UD multicast: one socket for each group that the process has joined. */
#include <netinet/udp.h>
#include <stdlib.h>

#include "common/util/sys.h"
#include "common/util/table.h"
#include "device/roce/udp/udp.h"

enum {
    RECEIVE_BUFFER = 4 * 1024 * 1024
};

struct group {
    struct udp_link *udp;
    struct util_list node;
    struct in6_addr address;
    struct engine_watch watch;
    struct util_table members; /* QPs, by number */
};

static struct group *find_group(struct udp_link *udp, const struct in6_addr *address)
{
    util_list_for_each (group, &udp->groups, struct group, node)
        if (util_address_equal(&group->address, address))
            return group;
    return NULL;
}

static void deliver(struct packet_stage *stage, struct roce_arrival *arrival)
{
    struct udp_link *udp = UTIL_CONTAINER(stage, struct udp_link, stage);
    struct group *group = find_group(udp, &arrival->route->destination);

    if (!group || arrival->packet.dest_qp != VERBENA_QP_MULTICAST) {
        roce_port_counters(udp->roce)->unknown_qp++;
        return;
    }
    util_table_for_each (member, &group->members)
        roce_receive_for(member->value, arrival);
}

static bool on_readable(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    return roce_udp_receive(UTIL_CONTAINER(watch, struct group, watch)->udp, watch->fd, deliver);
}

static int join_on(int fd, const struct in6_addr *group, unsigned ifindex)
{
    struct ip_mreqn four = {.imr_multiaddr.s_addr = group->s6_addr32[3],
                            .imr_ifindex = (int)ifindex};
    struct ipv6_mreq six = {*group, ifindex};

    return util_address_is_ipv4(group)
               ? setsockopt(fd, IPPROTO_IP, IP_ADD_MEMBERSHIP, &four, sizeof(four))
               : setsockopt(fd, IPPROTO_IPV6, IPV6_JOIN_GROUP, &six, sizeof(six));
}

/* The device may be one port over several interfaces, so it joins on each. */
static int join_everywhere(const struct verbs_device *device, int fd, const struct in6_addr *group)
{
    int error = -ENODEV;

    for (unsigned i = 0; i < verbs_gid_count(device); i++) {
        const struct host_address *gid = verbs_gid(device, i);

        if (gid && join_on(fd, group, gid->ifindex) == 0)
            error = 0;
        else if (gid && error)
            error = -errno;
    }
    return error;
}

static int open_socket(struct group *group)
{
    struct sockaddr_storage address;
    socklen_t length = util_socket_address(&address, &group->address, VERBENA_ROCE_PORT);
    int fd = util_socket(address.ss_family, SOCK_DGRAM);

    group->watch = (struct engine_watch){.ready = on_readable, .fd = fd, .data = true};
    if (fd < 0)
        return fd;
    if (address.ss_family == AF_INET6)
        ((struct sockaddr_in6 *)&address)->sin6_scope_id =
            verbs_main_address(group->udp->roce->device)->ifindex;
    /* The broker's sockets, and other members, hold the same port. */
    util_set_option(fd, SOL_SOCKET, SO_REUSEPORT, 1);
    util_set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    util_set_option(fd, SOL_SOCKET, SO_RCVBUF, RECEIVE_BUFFER);
    util_set_option(fd, SOL_UDP, UDP_NO_CHECK6_RX, 1);
    roce_udp_prepare_receiver(group->udp, fd);
    if (bind(fd, (struct sockaddr *)&address, length))
        return -errno;
    int error = join_everywhere(group->udp->roce->device, fd, &group->address);
    return error ? error : engine_watch(group->udp->roce->engine, &group->watch, EPOLLIN);
}

static void close_group(struct group *group)
{
    engine_unwatch(group->udp->roce->engine, &group->watch);
    util_close(&group->watch.fd);
    util_table_clear(&group->members);
    util_list_remove(&group->node);
    group->udp->group_count--;
    free(group);
}

int roce_udp_join(struct udp_link *udp, struct verbs_qp *qp, const struct in6_addr *address)
{
    struct group *group = find_group(udp, address);
    int error = 0;

    if (!group) {
        if (udp->group_count == VERBS_MAX_GROUPS)
            return util_refuse(ENOMEM, "ibv_attach_mcast: a process may join %d groups",
                               VERBS_MAX_GROUPS);
        group = calloc(1, sizeof(*group));
        if (!group)
            return -ENOMEM;
        group->udp = udp;
        group->address = *address;
        util_list_append(&udp->groups, &group->node);
        udp->group_count++;
        error = open_socket(group);
    }
    if (!error)
        error = util_table_put(&group->members, qp->ibv.qp_num, qp);
    if (!error)
        return 0;
    if (!group->members.count)
        close_group(group);
    return util_refuse(-error,
                       "QP 0x%06x: ibv_attach_mcast: cannot listen to %s on UDP port 4791: %s",
                       qp->ibv.qp_num, util_address_text(address).text, strerror(-error));
}

void roce_udp_leave(struct udp_link *udp, struct verbs_qp *qp, const struct in6_addr *address)
{
    struct group *group = find_group(udp, address);

    util_table_remove(&group->members, qp->ibv.qp_num);
    if (!group->members.count)
        close_group(group);
}

void roce_udp_groups_forget(struct udp_link *udp)
{
    util_list_for_each (group, &udp->groups, struct group, node)
        close_group(group);
}
