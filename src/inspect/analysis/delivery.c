/*
 * What a QP delivered, captured or not. A hole in its PSNs is judged only at the end, since a
 * packet may still come late: if it was acknowledged, the capture lost it.
 */
#include "inspect/analysis/internal.h"

enum {
    FORGOTTEN_MAX = 64, /* PSNs that are looked for in the history and not found */
};

static void judge_hole(struct inspect_analysis *analysis, struct inspect_flow *flow,
                       struct inspect_range hole)
{
    int64_t acked = inspect_flow_is_reliable(flow) ? flow->requests.acked : hole.start;
    int64_t missed = UTIL_MIN(hole.end, acked) - hole.start;
    struct inspect_note note = {
        .flow = flow, .frame = hole.frame, .value = (uint32_t)hole.start & VERBENA_PSN_MASK};

    if (missed > 0) {
        note.id = INSPECT_CAPTURE_LOSS;
        note.amount =
            inspect_ranges_lacking(&flow->requests.indirect, hole.start, hole.start + missed);
        inspect_count(analysis, flow, INSPECT_UNCAPTURED, note.amount, 0);
        flow->uncaptured_bytes += (uint64_t)((double)note.amount * hole.bytes);
    } else if (!flow->peer || !inspect_flow_is_reliable(flow) || !flow->peer->responses.started) {
        note.id = INSPECT_SEQUENCE_GAPS;
        note.amount = inspect_ranges_lacking(&flow->requests.indirect, hole.start, hole.end);
    }
    if (note.amount)
        inspect_note(analysis, note);
}

void inspect_make_room_for_hole(struct inspect_analysis *analysis, struct inspect_flow *flow)
{
    struct inspect_ranges *holes = &flow->requests.holes;

    while (holes->count >= INSPECT_RANGES_MAX - 1) {
        struct inspect_range oldest = holes->items[0];

        judge_hole(analysis, flow, oldest);
        inspect_ranges_remove(holes, oldest.start, oldest.end);
    }
}

static double mean_payload(const struct inspect_flow *flow)
{
    uint64_t packets = flow->counts[INSPECT_PACKETS] - flow->counts[INSPECT_RETRANSMITTED];

    return packets ? (double)flow->counts[INSPECT_PAYLOAD_BYTES] / (double)packets : 0;
}

/*
 * The payload of the PSNs that follow the latest new packet. A Write states its length, and packets
 * that are not a message's last are full. Others are taken to be like those that were captured.
 */
static double estimate_bytes(struct inspect_flow *flow, int64_t count, bool ends_in_message)
{
    struct inspect_requests *requests = &flow->requests;
    uint32_t mtu = flow->mtu ?: inspect_known_mtu(flow);
    double bytes = 0;

    if (mtu && requests->message_left) {
        int64_t packets = UTIL_MIN(count, inspect_packets_for(requests->message_left, mtu));
        uint32_t known = (uint32_t)UTIL_MIN(packets * mtu, (int64_t)requests->message_left);

        requests->message_left -= known;
        bytes += known;
        count -= packets;
    }
    if (mtu && count && ends_in_message) {
        bytes += mtu;
        count--;
    }
    return bytes +
           (double)count * (mtu && requests->open && ends_in_message ? mtu : mean_payload(flow));
}

void inspect_add_hole(struct inspect_analysis *analysis, struct inspect_flow *flow, int64_t start,
                      int64_t end, uint64_t frame, bool ends_in_message)
{
    double bytes = estimate_bytes(flow, end - start, ends_in_message) / (double)(end - start);

    inspect_make_room_for_hole(analysis, flow);
    inspect_ranges_add(&flow->requests.holes,
                       (struct inspect_range){start, end, frame, (float)bytes});
    flow->requests.in_message = false;
}

/* Goodput leaves these out, where the capture would have shown their acknowledgment. */
static void count_unacknowledged(struct inspect_analysis *analysis, struct inspect_flow *flow)
{
    const struct inspect_requests *requests = &flow->requests;
    int64_t psn = requests->next;
    bool is_stuck =
        requests->attempts >= INSPECT_ATTEMPTS_TO_ALARM || flow->findings >> INSPECT_STALL & 1;

    if (!flow->peer || !inspect_flow_is_reliable(flow) || flow->sampled ||
        !(flow->peer->responses.started || is_stuck))
        return;
    for (unsigned forgotten = 0; psn > requests->acked && forgotten < FORGOTTEN_MAX;) {
        const struct inspect_step *step =
            inspect_step_of(analysis, flow, (uint32_t)--psn & VERBENA_PSN_MASK, false, UINT64_MAX);

        forgotten += !step;
        if (step)
            flow->unacknowledged_bytes += step->length;
        else if (!inspect_ranges_find(&requests->holes, psn))
            flow->unacknowledged_bytes += (uint64_t)mean_payload(flow);
    }
    if (psn > requests->acked)
        flow->unacknowledged_bytes +=
            (uint64_t)(mean_payload(flow) *
                       (double)inspect_ranges_lacking(&requests->holes, requests->acked, psn));
}

/* A Read states its length, so it counts whole once it is answered, whatever the capture missed. */
static void count_completed_reads(struct inspect_flow *flow)
{
    const struct inspect_requests *requests = &flow->requests;
    struct inspect_flow *peer = flow->peer;

    if (!peer || !peer->mtu || flow->sampled || requests->read_length)
        return;

    uint64_t open = (uint64_t)UTIL_MAX(requests->next - requests->acked, 0) * peer->mtu;

    peer->read_bytes += requests->read_bytes - UTIL_MIN(requests->read_bytes, open);
}

void inspect_judge_delivery(struct inspect_analysis *analysis, struct inspect_flow *flow)
{
    count_unacknowledged(analysis, flow);
    count_completed_reads(flow);
    for (size_t i = 0; i < flow->requests.holes.count; i++)
        judge_hole(analysis, flow, flow->requests.holes.items[i]);
}
