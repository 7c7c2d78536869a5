/*
 * A TCP connection under made-up headers. Each end records its own direction, so both derive the
 * first sequence numbers from the addresses and ports.
 */
#include "device/capture/internal.h"

enum {
    PORTS_AND_SEQUENCE = 8,
    MAX_SEGMENT = VERBENA_TCP_PAYLOAD_MAX & ~3,
};

enum direction {
    OUT,
    IN,
};

static struct verbena_route route_of(const struct capture_stream *stream, enum direction direction)
{
    struct verbena_route route = *stream->route;

    if (direction == IN) {
        route.source = stream->route->destination;
        route.destination = stream->route->source;
        route.source_port = stream->route->destination_port;
        route.destination_port = stream->route->source_port;
    }
    return route;
}

static uint64_t flow_of(const struct capture_stream *stream, enum direction direction)
{
    struct verbena_route route = route_of(stream, direction);

    return capture_flow(&route, IPPROTO_TCP);
}

static size_t build(uint8_t *headers, const struct capture_stream *stream, enum direction direction,
                    uint8_t flags, const struct iovec *payload)
{
    struct verbena_route route = route_of(stream, direction);
    struct verbena_tcp tcp = {
        .sequence = direction == OUT ? stream->sent : stream->received,
        .window = UINT16_MAX,
        .flags = flags,
    };

    if (flags & VERBENA_TCP_ACK)
        tcp.acknowledgment = direction == OUT ? stream->received : stream->sent;
    return verbena_route_build_tcp(headers, &route, &tcp, payload, payload ? 1 : 0);
}

/* Moves the sequence number on, and records the segment if `shown`. */
static void segment(struct capture_stream *stream, enum direction direction, bool shown,
                    uint8_t flags, const void *data, size_t length)
{
    uint8_t headers[VERBENA_OUTER_HEADERS_MAX];
    struct iovec payload = {(void *)data, length};

    if (shown && capture.recording)
        capture_file_add(headers, build(headers, stream, direction, flags, &payload), data, length);
    *(direction == OUT ? &stream->sent : &stream->received) +=
        (uint32_t)length + !!(flags & (VERBENA_TCP_SYN | VERBENA_TCP_FIN));
}

static void segments(struct capture_stream *stream, enum direction direction, bool shown,
                     const uint8_t *data, size_t length)
{
    for (size_t done = 0; done < length; done += MAX_SEGMENT)
        segment(stream, direction, shown, VERBENA_TCP_ACK | VERBENA_TCP_PSH, data + done,
                UTIL_MIN(length - done, (size_t)MAX_SEGMENT));
}

static void handshake(struct capture_stream *stream, enum direction first, bool shown)
{
    segment(stream, first, shown, VERBENA_TCP_SYN, NULL, 0);
    segment(stream, first == OUT ? IN : OUT, shown, VERBENA_TCP_SYN | VERBENA_TCP_ACK, NULL, 0);
    segment(stream, first, shown, VERBENA_TCP_ACK, NULL, 0);
}

/* Call only when the peer has sent something: before that it need not have made its claim. */
static bool peer_is_outside(struct capture_stream *stream)
{
    if (stream->peer == CAPTURE_UNKNOWN) {
        uint8_t headers[VERBENA_OUTER_HEADERS_MAX];
        struct capture_stream first = *stream;

        first.received = (uint32_t)flow_of(stream, IN) + 1;

        size_t size = build(headers, &first, IN, 0, NULL);
        bool inside = capture_is_claimed(flow_of(stream, IN), headers + size - UTIL_TCP_HEADER_SIZE,
                                         PORTS_AND_SEQUENCE);

        stream->peer = inside ? CAPTURE_INSIDE : CAPTURE_OUTSIDE;
    }
    return stream->peer == CAPTURE_OUTSIDE;
}

/* The side that connected records the handshake; the other does if nobody else will. */
static bool begin_receiving(struct capture_stream *stream)
{
    if (!stream->open || !capture.recording)
        return false;

    bool unheard = stream->peer == CAPTURE_UNKNOWN;
    bool outside = peer_is_outside(stream);

    if (unheard && stream->sent == (uint32_t)flow_of(stream, OUT))
        handshake(stream, IN, outside);
    return true;
}

void capture_stream_open(struct capture_stream *stream, const struct verbena_route *route,
                         bool active)
{
    if (!capture.recording)
        return;
    stream->route = route;
    stream->open = true;
    stream->sent = (uint32_t)flow_of(stream, OUT);
    stream->received = (uint32_t)flow_of(stream, IN);
    capture_claim(flow_of(stream, OUT));
    if (active)
        handshake(stream, OUT, true);
}

void capture_stream_sent(struct capture_stream *stream, const void *data, size_t length)
{
    if (stream->open)
        segments(stream, OUT, true, data, length);
}

void capture_stream_received(struct capture_stream *stream, const void *data, size_t length)
{
    if (begin_receiving(stream))
        segments(stream, IN, stream->peer == CAPTURE_OUTSIDE, data, length);
}

void capture_stream_peer_closed(struct capture_stream *stream, bool reset)
{
    if (stream->peer_ended || !begin_receiving(stream))
        return;
    stream->peer_ended = true;
    /* An insider that was killed has recorded no FIN, so ours must not acknowledge one. */
    if (stream->peer == CAPTURE_OUTSIDE)
        segment(stream, IN, true, VERBENA_TCP_ACK | (reset ? VERBENA_TCP_RST : VERBENA_TCP_FIN),
                NULL, 0);
    capture_file_flush();
}

void capture_stream_close(struct capture_stream *stream, bool reset)
{
    if (!stream->open)
        return;
    /* Nothing shows of a connection that carried nothing. */
    if (stream->peer != CAPTURE_UNKNOWN || stream->sent != (uint32_t)flow_of(stream, OUT))
        segment(stream, OUT, true, VERBENA_TCP_ACK | (reset ? VERBENA_TCP_RST : VERBENA_TCP_FIN),
                NULL, 0);
    stream->open = false;
    capture_file_flush();
    capture_unclaim(flow_of(stream, OUT));
}
