/* The words and numbers in which the reports speak. */
#pragma once

#include "inspect/analysis/model.h"

/* Returned by value, so that they can stand in an argument list. */
struct inspect_phrase {
    char text[160];
};

struct inspect_sentences {
    char what[2048];   /* what the capture shows */
    const char *cause; /* the likely cause, and what to do */
};

const char *inspect_finding_key(enum inspect_finding_id id);
const char *inspect_severity_name(enum inspect_severity severity);
struct inspect_sentences inspect_finding_text(const struct inspect_analysis *analysis,
                                              const struct inspect_finding *finding);

/* Of the path's packets, or for pauses of the time: 0 to 1, or negative if it has none. */
double inspect_finding_share(const struct inspect_finding *finding);

/* "3.02 s behind, drifting by 40 ppm", "the reference" and so on. */
struct inspect_phrase inspect_clock_text(const struct inspect_tap_clock *clock);
/* How far the clock is ahead of the reference at its first frame, and how fast that grows. */
int64_t inspect_clock_offset(const struct inspect_tap_clock *clock);
double inspect_clock_drift(const struct inspect_tap_clock *clock);

/* Whether its delays are known as they are, and not only as the excess over the least. */
bool inspect_hop_is_timed(const struct inspect_analysis *analysis, const struct inspect_hop *hop);
/* "2 lost, 6 marked"; empty if there is none. */
struct inspect_phrase inspect_hop_events_text(const struct inspect_hop *hop);

struct inspect_phrase inspect_duration_text(uint64_t nanoseconds);
struct inspect_phrase inspect_size_text(uint64_t bytes);
struct inspect_phrase inspect_rate_text(double bits_per_second);
struct inspect_phrase inspect_date_text(uint64_t time);

/* "1 NAK" or "3 NAKs" */
struct inspect_phrase inspect_count_text(uint64_t count, const char *one, const char *many);

/* "10.0.0.1 QP 0x000011" or "10.0.0.1:7471": the flow's sender, and its receiver. */
struct inspect_phrase inspect_sender_text(const struct inspect_flow *flow);
struct inspect_phrase inspect_receiver_text(const struct inspect_flow *flow);

/* "RoCEv2 RC", with the upper protocol if one was seen. */
struct inspect_phrase inspect_kind_text(const struct inspect_flow *flow);
const char *inspect_service_name(const struct inspect_flow *flow);

/* "6 writes, 4 sends"; empty if there are none. */
struct inspect_phrase inspect_operations_text(const struct inspect_flow *flow);

/* "12 retransmitted, 2 NAKs", from the counts of a flow or the totals; empty if there is none. */
struct inspect_phrase inspect_trouble_text(const uint64_t counts[INSPECT_COUNTS]);

/* "handshake", "sequence" and so on; NULL for INSPECT_UNPAIRED. */
const char *inspect_pairing_key(enum inspect_pairing pairing);
const char *inspect_pairing_text(enum inspect_pairing pairing);

/* Of UDP or TCP. */
static inline unsigned inspect_source_port(const struct inspect_flow *flow)
{
    return flow->protocol == VERBENA_PROTOCOL_TCP ? flow->source : flow->source_port;
}

/* Whether the sender's QP or port is known, and which it is. */
bool inspect_flow_source(const struct inspect_flow *flow, uint32_t *source);

/* From the connection's first packet to its last. */
uint64_t inspect_connection_start(const struct inspect_flow *flow);
uint64_t inspect_connection_duration(const struct inspect_flow *flow);

/* In bits a second over the connection's duration; negative if it is unknown. */
double inspect_goodput(const struct inspect_flow *flow);
