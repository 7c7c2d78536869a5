/*
 * usage: ports_watch INDEX
 *
 * Prints a line at the start and after each event of that device: the event, the port's state and
 * MTU, and each GID from index 3 on, with "-" for a hole.
 */
#include <arpa/inet.h>

#include "device/verbs/rig/rig.h"

static void report(struct ibv_context *context, const char *event)
{
    struct ibv_gid_entry entries[256];
    struct ibv_port_attr port;
    char text[INET6_ADDRSTRLEN];
    ssize_t count = ibv_query_gid_table(context, entries, UTIL_COUNT(entries), 0);

    CHECK(count >= 0);
    OK(ibv_query_port(context, 1, &port));
    printf("%s %s %d", event, ibv_port_state_str(port.state), 128 << port.active_mtu);
    for (uint32_t i = 0, next = 3; i < count; i++) {
        if (entries[i].gid_index < next)
            continue;
        while (next++ < entries[i].gid_index)
            printf(" -");
        inet_ntop(AF_INET6, &entries[i].gid, text, sizeof(text));
        printf(" %s", strncmp(text, "::ffff:", 7) ? text : text + 7);
    }
    puts("");
    fflush(stdout);
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    struct ibv_device **devices = MADE(ibv_get_device_list(NULL));
    struct ibv_context *context = MADE(ibv_open_device(devices[strtoul(argv[1], NULL, 10)]));
    struct ibv_async_event event;

    report(context, "START");
    while (ibv_get_async_event(context, &event) == 0) {
        ibv_ack_async_event(&event);
        report(context, event.event_type == IBV_EVENT_PORT_ERR      ? "PORT_ERR"
                        : event.event_type == IBV_EVENT_PORT_ACTIVE ? "PORT_ACTIVE"
                        : event.event_type == IBV_EVENT_GID_CHANGE  ? "GID_CHANGE"
                                                                    : "OTHER");
    }
    return 1;
}
