/*
 * What `analyze` knows. A path is one direction between two hosts. A flow is what one QP, or one
 * direction of a TCP connection, sends on a path; two paired flows make a connection.
 */
#pragma once

#include "common/util/table.h"
#include "inspect/analysis/histogram.h"
#include "inspect/analysis/history.h"
#include "inspect/analysis/ranges.h"
#include "inspect/analysis/timeline.h"
#include "inspect/analysis/timers.h"
#include "inspect/taps/taps.h"
#include "wire/sampling.h"

#define INSPECT_FLOWS_MAX 500000
#define INSPECT_FINDING_FRAMES 64
#define INSPECT_LADDERS_MAX 200
#define INSPECT_LADDER_STEPS 28
#define INSPECT_WORST_FLOWS 3
#define INSPECT_ASSUMED_GBITS 100 /* a link's speed, for the length of a pause */

enum inspect_count {
    INSPECT_PACKETS,
    INSPECT_PAYLOAD_BYTES, /* each byte once */
    INSPECT_RETRANSMITTED,
    INSPECT_NAKS,
    INSPECT_RNR_NAKS,
    INSPECT_TIMEOUTS,
    INSPECT_CNPS,
    INSPECT_CE_MARKS,
    INSPECT_ICRC_ERRORS,
    INSPECT_CAPTURE_DUPLICATES,
    INSPECT_UNCAPTURED,
    INSPECT_REORDERED,
    INSPECT_COUNTS,
};

enum inspect_operation {
    INSPECT_SENDS,
    INSPECT_WRITES,
    INSPECT_READS,
    INSPECT_ATOMICS,
    INSPECT_FLUSHES,
    INSPECT_OPERATIONS,
};

enum inspect_pairing {
    INSPECT_UNPAIRED,
    INSPECT_BY_HANDSHAKE,
    INSPECT_BY_SEQUENCE,
    INSPECT_BY_SOURCE_PORT,
    INSPECT_BY_ELIMINATION,
    INSPECT_BY_HEADERS, /* UD and TCP name both ends in every packet */
};

enum inspect_severity {
    INSPECT_INFO,
    INSPECT_WARNING,
    INSPECT_ERROR,
};

/* Worst first. */
enum inspect_finding_id {
    INSPECT_NO_ANSWER,
    INSPECT_REMOTE_ERROR,
    INSPECT_TERMINATE,
    INSPECT_CORRUPTION,
    INSPECT_STALL,
    INSPECT_LOST_BETWEEN,
    INSPECT_FABRIC_LOSS,
    INSPECT_READ_LOSS,
    INSPECT_TIMEOUT,
    INSPECT_TCP_LOSS,
    INSPECT_SWITCH_DROPS,
    INSPECT_TRIMMED,
    INSPECT_RNR,
    INSPECT_STRAGGLER,
    INSPECT_REJECTED,
    INSPECT_CM_REPEATED,
    INSPECT_SLOW_CONNECT,
    INSPECT_MALFORMED,
    INSPECT_MTU_MISMATCH,
    INSPECT_DSCP_MISMATCH,
    INSPECT_PRIORITY_MISMATCH,
    INSPECT_PAUSES,
    INSPECT_CONGESTION,
    INSPECT_CNP,
    INSPECT_SHARED_PORT,
    INSPECT_NO_RDMA,
    INSPECT_REWRITING_MIRROR,
    INSPECT_MARKED_BETWEEN,
    INSPECT_REWRITTEN_BETWEEN,
    INSPECT_UNSEEN_BETWEEN,
    INSPECT_CAPTURE_LOSS,
    INSPECT_MISSED_BY_TAP,
    INSPECT_STREAM_GAPS,
    INSPECT_SEQUENCE_GAPS,
    INSPECT_DOUBLED,
    INSPECT_REORDERING,
    INSPECT_ONE_DIRECTION,
    INSPECT_AMBIGUOUS,
    INSPECT_CUT_FRAMES,
    INSPECT_SAMPLED,
    INSPECT_FINDING_IDS,
};

/* The packets of one connection before and after a finding's first occurrence. */
struct inspect_ladder {
    struct inspect_flow *flow;
    unsigned count;
    struct inspect_step steps[INSPECT_LADDER_STEPS];
    uint32_t tap_frames[]; /* for each step, as in struct inspect_analysis */
};

/* Where a lost packet was, as far as one capture point tells. */
enum inspect_side_of_loss {
    INSPECT_SIDE_UNKNOWN,
    INSPECT_SIDE_PASSED,
    INSPECT_SIDE_ABSENT,
};

enum inspect_connect_wait {
    INSPECT_WAIT_REPLY,
    INSPECT_WAIT_RTU,
    INSPECT_WAIT_TCP,
};

enum inspect_rewritten_field {
    INSPECT_FIELD_DSCP,
    INSPECT_FIELD_ECN,
    INSPECT_FIELD_PRIORITY,
};

/* One flow's part in a finding. */
struct inspect_part {
    struct inspect_part *next; /* of the flow */
    struct inspect_flow *flow;
    struct inspect_finding *finding;
    uint64_t occurrences, cost;
};

/* Packets that did not show at the end of a hop, and are not known to have arrived. */
struct inspect_absences {
    uint64_t count;
    struct inspect_flow *flow; /* the first one's */
    uint64_t frames[INSPECT_FINDING_FRAMES];
};

enum inspect_evidence {
    INSPECT_RESENT,         /* or overdue: the transport shows that it did not arrive */
    INSPECT_UNACKNOWLEDGED, /* its service has no way to tell */
    INSPECT_NO_EVIDENCE,
    INSPECT_EVIDENCES,
};

/* A path's way from one tap to the next. With `from` equal to `to`, it stands for that tap. */
struct inspect_hop {
    struct inspect_hop *next; /* on its path */
    struct inspect_path *path;
    uint8_t from, to;
    bool bypassed; /* flows that `to` never saw were delivered */
    uint64_t packets, lost, marked, rewritten, damaged;
    struct inspect_histogram delays;
    struct inspect_absences *absences[INSPECT_COVERAGES][INSPECT_EVIDENCES];
    struct inspect_finding *losses; /* once one is suspected */
};

struct inspect_tap_counts {
    uint64_t packets, missed;
    bool
        bypassed[INSPECT_COVERAGES]; /* packets were delivered before its start, or after its end */
};

/* All occurrences of one kind of trouble on one path. */
struct inspect_finding {
    struct inspect_finding *next; /* on its path */
    struct inspect_path *path;
    struct inspect_hop *hop; /* or NULL */
    enum inspect_finding_id id;
    uint32_t flows;
    uint64_t occurrences;
    uint64_t amount; /* PSNs, bytes or nanoseconds, by the kind */
    uint64_t cost;   /* nanoseconds that senders waited; 0 if that is unknown */

    /* Made by inspect_analysis_finish. */
    const struct in6_addr *host; /* that it is filed under; NULL for the capture */
    enum inspect_severity severity;
    uint64_t out_of; /* the packets, requests or time that it is a share of; or 0 */
    const struct inspect_part *worst[INSPECT_WORST_FLOWS];
    uint32_t ports, other_ports; /* the path's source ports that have a part in a loss, and none */

    /* The first occurrence. */
    struct inspect_flow *flow; /* or NULL */
    uint32_t value, other;
    struct inspect_ladder *ladder;

    uint32_t frame_count;
    bool more_frames;
    bool assumes_speed; /* the time of its pauses depends on the link's */
    uint64_t *frames;
};

/* How many packets a mirror has doubled, of how many. */
struct inspect_doubling {
    uint64_t originals, copies;
};

struct inspect_path {
    struct inspect_path *reverse;
    struct inspect_finding *findings;
    struct inspect_flow *last_flow; /* the newest connected flow */
    struct in6_addr source, destination;
    uint64_t key;
    uint64_t packets;
    uint64_t originals, requests; /* without copies; counted at the end */
    uint64_t good_icrcs, bad_icrcs;
    struct inspect_doubling doubling; /* of late */
    uint32_t copy_lag;                /* nanoseconds from a packet to its copy: the most, of late */
    uint32_t flows;                   /* connected ones */
    uint32_t nak_psn;                 /* of the latest NAK from a QP that is not paired */
    bool has_nak;
    bool unpaired_responses; /* the latest response came from such a QP */
    bool ids_vary;
    bool has_id;
    uint16_t last_id;
    uint16_t causes;
    uint16_t solved_ports; /* failing ICRCs that would hold with another UDP source port */
    uint16_t true_port;    /* the first one's */
    struct inspect_hop *hops;
    struct inspect_pausing *pausing;
    uint64_t read_response_frame; /* the latest */
    uint64_t disconnect_time;     /* of the latest DREQ */
    uint8_t source_mac[6];        /* 0 unless no router lies between the source and the capture */
};

/* PSNs are unwrapped: they go on counting past 2^24. */
struct inspect_requests {
    int64_t first;
    int64_t next;    /* after the highest seen */
    int64_t follows; /* the PSN that would follow the last packet */
    int64_t acked;   /* all before it are */
    int64_t run;     /* where the latest run of resends began */
    int64_t nak;     /* what the latest NAK asks for, if `nak_pending` */
    int64_t read;    /* a Read whose number of PSNs is not known yet, if `read_length` */
    uint64_t last_time;
    uint64_t fresh_frame; /* of the latest new request */
    uint64_t probe_frame; /* of the latest probe before it started, whose PSN is in `first` */
    uint64_t run_frame;
    uint64_t nak_time;
    uint64_t message_time;
    uint64_t read_bytes;                   /* that its Reads ask for, each once */
    uint64_t waiting_since, waiting_frame; /* the latest progress of what awaits an answer */
    int64_t run_end;                       /* after the PSNs that the latest resend takes */
    uint32_t message_left;                 /* bytes of a Write that are still to come */
    struct inspect_ranges holes;
    struct inspect_ranges indirect; /* PSNs seen only in a damaged packet or a Read response */
    struct inspect_timers timers;
    /* Packets that have just filled holes unasked: the next shows whether they began a resend. */
    uint64_t late_frame, late_overtaker;
    uint32_t late, late_psn;
    uint32_t read_length;
    uint32_t message_bytes;
    uint16_t attempts; /* runs from `run` that had no answer */
    bool started;
    bool in_run;
    bool guessed;    /* how many PSNs a Read took */
    bool unsized;    /* the latest new request is a Read whose length was cut off */
    bool in_message; /* whose packets have all been seen so far */
    bool open;       /* the latest new packet was not the last of its message */
    bool nak_pending;
    bool nak_is_rnr;
    bool untimed; /* iWARP */
};

struct inspect_responses {
    int64_t next;                  /* after the highest PSN answered */
    uint64_t frame;                /* that answered it */
    struct inspect_ranges holes;   /* among Read responses */
    struct inspect_ranges damaged; /* Read responses with a bad ICRC */
    uint64_t last_frame, last_time;
    int64_t counted; /* the holes before it have been counted as lost */
    bool started;
    bool in_read;
    bool replaying; /* it has gone back to a response that was asked for again */
    bool refused;   /* the latest response was a NAK */
    bool after_rnr; /* the latest response was an RNR NAK */
};

/* Repeats that came too early in the capture to tell whether a mirror made them. */
struct inspect_undecided {
    uint64_t frame;
    uint32_t sequence;
    uint8_t packets, requests, naks, rnr_naks, cnps;
};

struct inspect_flow {
    struct inspect_path *path;
    struct inspect_flow *peer;
    uint32_t index;
    uint32_t destination; /* the QP, or the TCP port */
    uint32_t source;      /* the same, for INSPECT_BY_HEADERS */
    uint8_t protocol;     /* enum verbena_protocol */
    uint8_t service;      /* enum verbena_service */
    uint8_t pairing;      /* enum inspect_pairing */
    uint8_t votes;        /* for a pairing by sequence or port */
    uint8_t upper;        /* enum inspect_upper_protocol */
    uint8_t dscp;
    uint8_t priority; /* of the VLAN tag, or InfiniBand's service level */
    bool has_dscp;
    bool has_priority;
    bool has_service;
    bool management;
    bool sampled;
    struct wire_directions estimates; /* from its samples */
    bool ambiguous;
    bool port_is_shared;
    bool watched; /* by a ladder that is not full */
    uint16_t source_port;
    uint16_t service_port;
    uint16_t mtu; /* as full packets show it */
    uint16_t agreed_mtu;
    uint32_t largest;  /* payload */
    uint64_t findings; /* those that count this flow, by id */
    struct inspect_part *parts;
    const struct inspect_route *route;
    struct inspect_missing *missing; /* what a tap lacks, until it is judged */

    uint64_t first_frame, mtu_frame;
    uint64_t first_time, last_time;
    uint64_t close_time; /* of TCP: when either end sent a FIN or a reset */
    uint64_t rnr_wait;
    uint64_t hop_wait_end, nak_wait_end; /* up to when a wait has been charged to such a loss */
    uint64_t uncaptured_bytes;           /* delivered, by estimate */
    uint64_t unacknowledged_bytes;       /* captured */
    uint64_t read_bytes;   /* of the peer's Reads that it has answered to their ends */
    uint64_t stream_bytes; /* of TCP, each once */
    uint64_t counts[INSPECT_COUNTS];
    uint64_t operations[INSPECT_OPERATIONS];
    struct inspect_histogram sizes, latencies;
    struct inspect_timeline *timeline; /* only the first flows have one */
    struct inspect_requests requests;
    struct inspect_responses responses;
    struct inspect_undecided undecided;
};

struct inspect_list {
    void **items;
    size_t count;
};

void inspect_list_add(struct inspect_list *list, void *item);

struct inspect_analysis {
    bool sequence_only;  /* for `dump`: follow PSNs, but count and time no messages */
    bool with_pictures;  /* keep timelines and ladders */
    unsigned link_gbits; /* as the user gave it, or 0 */
    uint64_t frames;
    uint64_t first_time, last_time; /* of all frames */
    uint64_t origin;                /* of the timelines: the first RDMA packet */
    uint64_t last_rdma_time;
    uint64_t totals[INSPECT_COUNTS];
    uint64_t pauses;
    uint64_t tcp_duplicates;
    uint64_t crc_unchecked; /* packets that are cut short, or have no CRC */
    uint64_t untracked;     /* packets of flows past INSPECT_FLOWS_MAX */
    struct inspect_doubling doubling;
    struct inspect_timeline *timeline;

    struct util_table paths_by_key, flows_by_key, flows_by_port;
    struct inspect_list paths, flows;
    struct inspect_list ladders;
    unsigned timelines;
    size_t timer_budget;
    struct inspect_history *history;
    struct util_table connecting; /* when each unfinished handshake began */

    const struct inspect_census *census; /* if there is no RDMA */

    /* With one tap in one file, these are NULL. */
    const struct inspect_taps *taps;
    const struct inspect_transit *transit; /* of the event that is being seen */
    uint32_t *tap_frames; /* for each step of the history, its frame at each tap, or 0 */
    struct inspect_tap_counts tap_counts[INSPECT_TAPS_MAX];
    struct inspect_list hops;
    size_t missing_budget;

    /* Made by inspect_analysis_finish. */
    struct inspect_list connections; /* the flow that began each, busiest first */
    struct inspect_list findings;    /* worst first */
};

/* analysis.c */
struct inspect_analysis *inspect_analysis_new(bool with_pictures);
void inspect_analysis_see_frame(struct inspect_analysis *analysis, uint64_t time);
void inspect_analysis_see(struct inspect_analysis *analysis, const struct inspect_event *event);
/* For a merged capture: the first once, and then the second in place of inspect_analysis_see. */
void inspect_analysis_use_taps(struct inspect_analysis *analysis, const struct inspect_taps *taps);
void inspect_analysis_see_transit(struct inspect_analysis *analysis,
                                  const struct inspect_event *event,
                                  const struct inspect_transit *transit);
void inspect_analysis_free(struct inspect_analysis *analysis);

/* conclusions.c */
/* The census must outlive the analysis. */
void inspect_analysis_note_no_rdma(struct inspect_analysis *analysis,
                                   const struct inspect_census *census);
void inspect_analysis_finish(struct inspect_analysis *analysis);
