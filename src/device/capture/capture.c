/* RoCEv2 packets, under the headers that they had or would have had. */
#include "common/host/host.h"
#include "device/capture/internal.h"

enum {
    ROCE_PORT = 4791,
};

bool capture_active;

void capture_update_active(void)
{
    capture_active = capture_recording || capture_tap_count;
}

static struct verbena_route route_of(const struct capture_datagram *datagram)
{
    return (struct verbena_route){
        .source = datagram->source,
        .destination = datagram->destination,
        .source_port = datagram->source_port,
        .destination_port = ROCE_PORT,
        .traffic_class = datagram->traffic_class,
        .hop_limit = datagram->hop_limit,
    };
}

static void record(const struct verbena_route *route, const struct capture_datagram *datagram,
                   bool to_file, bool to_taps)
{
    uint8_t headers[VERBENA_OUTER_HEADERS_MAX];
    size_t size = verbena_route_build_udp(headers, route, datagram->ipv4_id, datagram->length);

    if (to_file)
        capture_file_add(headers, size, datagram->data, datagram->length);
    if (to_taps)
        capture_taps_add(headers, size, datagram->data, datagram->length);
}

void capture_sent(const struct capture_datagram *datagram)
{
    struct verbena_route route = route_of(datagram);

    if (capture_recording)
        capture_claim(capture_flow(&route, IPPROTO_UDP));
    record(&route, datagram, capture_recording, capture_tap_count);
}

/* A sender on this host is tapped itself. */
void capture_received(const struct capture_datagram *datagram)
{
    struct verbena_route route = route_of(datagram);
    bool to_file = capture_recording && !capture_is_inside(capture_flow(&route, IPPROTO_UDP),
                                                           datagram->data, datagram->length);

    record(&route, datagram, to_file, capture_tap_count && !host_is_local(&datagram->source));
}

void capture_flush(void)
{
    capture_file_flush();
    capture_taps_flush();
}
