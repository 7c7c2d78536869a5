/* sFlow from switches. Each datagram gets made-up outer headers, so that it can be saved too. */
#include <errno.h>
#include <linux/sock_diag.h>
#include <stdio.h>
#include <unistd.h>
#include <verbena/wire.h>

#include "common/util/clock.h"
#include "common/util/endpoint.h"
#include "inspect/source/source.h"

#define SOCKET_BUFFER (4 << 20)

struct collector {
    struct inspect_source source;
    struct in6_addr address;
    uint16_t port;
    uint8_t frame[VERBENA_OUTER_HEADERS_MAX + UINT16_MAX];
};

static enum inspect_read read_record(struct inspect_source *source, struct inspect_record *record,
                                     struct inspect_problem *problem)
{
    struct collector *collector = (struct collector *)source;
    uint8_t *payload = collector->frame + VERBENA_OUTER_HEADERS_MAX;
    struct sockaddr_storage from;
    socklen_t size = sizeof(from);
    ssize_t count = recvfrom(source->fd, payload, UINT16_MAX, 0, (struct sockaddr *)&from, &size);

    if (count < 0 && (errno == EAGAIN || errno == EINTR))
        return INSPECT_READ_WAIT;
    if (count < 0) {
        inspect_fail(problem, "cannot receive on %s: %s", source->name, strerror(errno));
        return INSPECT_READ_FAILED;
    }

    struct verbena_route route = {.destination = collector->address,
                                  .destination_port = collector->port};
    uint8_t headers[VERBENA_OUTER_HEADERS_MAX];

    route.source = util_address_of((struct sockaddr *)&from, &route.source_port);
    if (util_address_is_ipv4(&route.source) && !util_address_is_ipv4(&route.destination))
        route.destination = util_address_from_ipv4(&(struct in_addr){INADDR_ANY});

    size_t length = verbena_route_build_udp(headers, &route, 0, (size_t)count);

    record->bytes = memcpy(payload - length, headers, length);
    record->captured = record->length = (uint32_t)(length + (size_t)count);
    record->time = util_clock(CLOCK_REALTIME);
    return INSPECT_READ_RECORD;
}

static int64_t drops(struct inspect_source *source)
{
    uint32_t counts[SK_MEMINFO_VARS];
    socklen_t size = sizeof(counts);

    if (getsockopt(source->fd, SOL_SOCKET, SO_MEMINFO, counts, &size))
        return -1;
    return counts[SK_MEMINFO_DROPS];
}

static void close_collector(struct inspect_source *source)
{
    if (source->fd >= 0)
        close(source->fd);
    free(source);
}

static bool start(struct collector *collector, const char *endpoint,
                  struct inspect_problem *problem)
{
    struct inspect_source *source = &collector->source;
    struct sockaddr_storage local;
    socklen_t size = sizeof(local);
    const char *reason = util_endpoint_parse(endpoint, "0.0.0.0", VERBENA_SFLOW_PORT, &local);

    if (reason) {
        problem->usage = true;
        return inspect_fail(problem, "cannot use 'sflow:%s': %s", endpoint, reason);
    }
    source->fd = socket(local.ss_family, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (source->fd < 0 || bind(source->fd, (struct sockaddr *)&local, size) ||
        getsockname(source->fd, (struct sockaddr *)&local, &size))
        return inspect_fail(problem, "cannot listen on sflow:%s: %s", endpoint, strerror(errno));
    setsockopt(source->fd, SOL_SOCKET, SO_RCVBUF, &(int){SOCKET_BUFFER}, sizeof(int));
    collector->address = util_address_of((struct sockaddr *)&local, &collector->port);
    snprintf(source->name, sizeof(source->name), "sflow:%s",
             util_endpoint_text(&collector->address, collector->port).text);
    return true;
}

struct inspect_source *inspect_open_sflow(const char *endpoint, struct inspect_problem *problem)
{
    struct collector *collector = util_allocate(sizeof(*collector));

    collector->source = (struct inspect_source){
        .read = read_record,
        .close = close_collector,
        .drops = drops,
        .link = VERBENA_LINK_ETHERNET,
        .fd = -1,
        .live = true,
        .hint =
            "Check that the switch sends sFlow version 5 to this address, and samples the ports "
            "that carry RoCE; at one in thousands, light traffic may never be picked. A mirror "
            "port sees every packet.",
    };
    if (start(collector, endpoint, problem))
        return &collector->source;
    close_collector(&collector->source);
    return NULL;
}
