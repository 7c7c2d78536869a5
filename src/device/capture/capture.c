/* RoCEv2 packets, under the headers that they had or would have had. */
#include "common/host/host.h"
#include "device/capture/internal.h"

struct capture capture;
bool capture_active;

/* The broker passes the taps to a child again if it uses the device. */
void capture_forget(void)
{
    capture_file_stop();
    capture_taps_close();
}

void capture_update_active(void)
{
    capture_active = capture.recording || capture.tap_count;
}

static void record(const struct verbena_route *route, uint16_t ipv4_id, const void *data,
                   size_t length, bool to_file, bool to_taps)
{
    uint8_t headers[VERBENA_OUTER_HEADERS_MAX];
    size_t size = verbena_route_build_udp(headers, route, ipv4_id, length);

    if (to_file)
        capture_file_add(headers, size, data, length);
    if (to_taps)
        capture_taps_add(route, headers, size, data, length);
}

void capture_sent(const struct verbena_route *route, uint16_t ipv4_id, const void *data,
                  size_t length)
{
    if (capture.recording)
        capture_claim(capture_flow(route, IPPROTO_UDP));
    record(route, ipv4_id, data, length, capture.recording, capture.tap_count);
}

/* A sender on this host is tapped itself. */
void capture_received(const struct verbena_route *route, uint16_t ipv4_id, const void *data,
                      size_t length)
{
    bool to_file =
        capture.recording && !capture_is_inside(capture_flow(route, IPPROTO_UDP), data, length);

    record(route, ipv4_id, data, length, to_file,
           capture.tap_count && !host_is_local(&route->source));
}

void capture_flush(void)
{
    capture_file_flush();
    capture_taps_flush();
}
