/* The kernel's notices about interfaces and addresses. */
#include <linux/rtnetlink.h>
#include <stdlib.h>

#include "common/host/internal.h"
#include "common/util/sys.h"

enum {
    NOTICE_SIZE = 32768,
    NOTICES_PER_ROUND = 1024,
};

int host_changes_open(void)
{
    struct sockaddr_nl groups = {
        .nl_family = AF_NETLINK,
        .nl_groups = RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR,
    };
    int fd = (int)util_syscall(SYS_socket, AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC,
                               NETLINK_ROUTE, 0, 0);
    int error = fd < 0 ? fd : (int)util_syscall(SYS_bind, fd, (long)&groups, sizeof(groups), 0, 0);

    if (error)
        util_close(&fd);
    return error ?: fd;
}

static bool is_failover(const struct nlmsghdr *notice)
{
    long left = (long)IFLA_PAYLOAD(notice);

    for (struct rtattr *item = IFLA_RTA(NLMSG_DATA(notice));
         notice->nlmsg_type == RTM_NEWLINK && RTA_OK(item, left); item = RTA_NEXT(item, left))
        if (item->rta_type == IFLA_EVENT)
            return *(const uint32_t *)RTA_DATA(item) == IFLA_EVENT_BONDING_FAILOVER;
    return false;
}

bool host_changes_read(int fd, void (*failed_over)(unsigned ifindex, void *context), void *context)
{
    struct host_caller caller = host_enter();
    void *buffer = malloc(NOTICE_SIZE);
    unsigned count = 0;

    for (; count < NOTICES_PER_ROUND; count++) {
        long left = util_recv(fd, buffer, buffer ? NOTICE_SIZE : 0, MSG_DONTWAIT);

        /* Notices that were lost to a full socket do no harm: the scan sees the result. */
        if (left < 0 && left != -ENOBUFS)
            break;
        for (struct nlmsghdr *notice = buffer; notice && NLMSG_OK(notice, left);
             notice = NLMSG_NEXT(notice, left))
            if (is_failover(notice))
                failed_over((unsigned)((struct ifinfomsg *)NLMSG_DATA(notice))->ifi_index, context);
    }
    free(buffer);
    if (count)
        host_rescan();
    host_leave(caller);
    return count;
}
