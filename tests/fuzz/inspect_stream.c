/* uses: inspect */
/*
 * One TCP connection, as segments that are cut, repeated and out of order, and the protocols above
 * RDMA. Each segment is a byte of flags, a signed jump in the sequence, a length and its payload.
 */
#include "common/util/endpoint.h"
#include "inspect/decode/upper.h"
#include "inspect/print/print.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

enum {
    BACKWARD = 1,
    SYN = 2,
    CUT = 4,
    LONG = 8,
    JUMP = 16,
};

static struct inspect_out out = {.fd = -1};

static void on_event(void *context, const struct inspect_event *event)
{
    (void)context;
    if (event->type != INSPECT_TCP)
        inspect_print_json(&out, event, true);
}

static void send_segment(struct inspect_decoder *decoder, uint8_t flags,
                         const struct verbena_tcp *tcp, struct iovec payload)
{
    static uint64_t number;
    struct in6_addr hosts[] = {util_address_from_ipv4("\12\0\0\1"),
                               util_address_from_ipv4("\12\0\0\2")};
    unsigned side = flags & BACKWARD;
    struct verbena_route route = {hosts[side], hosts[!side], 3260 + side, 3261 - side, 0, 0, 0};
    uint8_t headers[VERBENA_OUTER_HEADERS_MAX];
    size_t size = verbena_route_build_tcp(headers, &route, tcp, &payload, 1);
    size_t kept = flags & CUT ? payload.iov_len / 2 : payload.iov_len;
    uint8_t *frame = util_allocate(size + kept);

    memcpy(mempcpy(frame, headers, size), payload.iov_base, kept);
    inspect_decode(decoder, &(struct inspect_record){.number = ++number,
                                                     .bytes = frame,
                                                     .captured = (uint32_t)(size + kept),
                                                     .length = (uint32_t)(size + payload.iov_len),
                                                     .link = VERBENA_LINK_ETHERNET});
    free(frame);
}

static void read_uppers(const uint8_t *data, uint32_t size)
{
    for (unsigned protocol = INSPECT_UPPER_NONE; protocol <= INSPECT_UPPER_SMB; protocol++) {
        struct inspect_session session = {
            .protocol = protocol, .from_start = true, .admin_queue = size & 1};
        struct inspect_upper upper;

        inspect_session_decode(&session, &(struct inspect_message){data, size, size, true, true},
                               &upper);
        inspect_session_decode(
            &session, &(struct inspect_message){data, size, size + 9, false, false}, &upper);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct inspect_decoder *decoder = inspect_decoder_new(on_event, NULL);
    uint32_t next[2] = {UINT32_MAX - 100, 0};

    read_uppers(data, (uint32_t)size);
    for (size_t at = 0; at + 3 <= size;) {
        uint8_t flags = data[at], side = flags & BACKWARD;
        size_t length = UTIL_MIN((size_t)data[at + 2] * (flags & LONG ? 8 : 1), size - at - 3);
        struct verbena_tcp tcp = {.sequence =
                                      next[side] + (flags & JUMP ? (int8_t)data[at + 1] * 4 : 0),
                                  .acknowledgment = next[!side] - (flags >> 5) * 16,
                                  .flags = flags & SYN ? VERBENA_TCP_SYN : VERBENA_TCP_ACK};

        send_segment(decoder, flags, &tcp, (struct iovec){(void *)(data + at + 3), length});
        next[side] = tcp.sequence + (uint32_t)length + !!(flags & SYN);
        at += 3 + length;
    }
    inspect_decoder_finish(decoder);
    return 0;
}
