/* Why a reliable QP's request has had no answer: the one reasoning of --explain and `why`. */
#pragma once

#include "common/snapshot/peers.h"

/* Those before SNAPSHOT_CAUSE_LOST keep every request from being answered. */
enum snapshot_cause {
    SNAPSHOT_CAUSE_PORT_DOWN,
    SNAPSHOT_CAUSE_PEER_PORT_DOWN,
    SNAPSHOT_CAUSE_PEER_GONE,
    SNAPSHOT_CAUSE_PEER_NOT_READY,
    SNAPSHOT_CAUSE_PEER_IN_ERROR,
    SNAPSHOT_CAUSE_PEER_STOPPED,
    SNAPSHOT_CAUSE_WRONG_TYPE,
    SNAPSHOT_CAUSE_WRONG_QP,
    SNAPSHOT_CAUSE_WRONG_GID,
    SNAPSHOT_CAUSE_WRONG_PSN,
    SNAPSHOT_CAUSE_LARGE_PACKETS,
    SNAPSHOT_CAUSE_LOST,
    SNAPSHOT_CAUSE_ANSWERS_LOST,
    SNAPSHOT_CAUSE_UNKNOWN,
    SNAPSHOT_CAUSES,
};

/* As in JSON: "peer-gone". */
const char *snapshot_cause_name(unsigned cause);

/* What the device has learnt from the network. All zeros is nothing. */
struct snapshot_evidence {
    bool answered;    /* the peer has been heard from */
    bool peer_gone;   /* no process has the peer's QP numbers */
    bool psn_differs; /* the peer has asked for `peer_psn`, which was never sent */
    uint32_t peer_psn;
    enum {
        SNAPSHOT_NOT_PROBED,
        SNAPSHOT_PROBES_ANSWERED, /* small packets, sent beside the last tries */
        SNAPSHOT_PROBES_LOST,
    } probes;
    uint32_t route_mtu; /* the largest path MTU that the route takes */
    bool v1_off_link;   /* it is RoCE v1, and a router is on the way */
    int routable_sgid;  /* then the index to use instead */
};

struct snapshot_silence {
    enum snapshot_writer writer;
    const struct snapshot_qp *qp;
    const struct snapshot_port *port;
    const struct snapshot_peer *peer;
    struct snapshot_request request; /* all zeros if the QP only waits for a message */
    uint64_t failure_time;           /* or 0 while it is still tried */
    struct snapshot_evidence evidence;
};

/* Sets the cause and its text: a clause about the peer's QP, with what to do. */
void snapshot_judge_silence(const struct snapshot_silence *silence,
                            struct snapshot_verdict *verdict);
