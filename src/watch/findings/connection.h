/*
 * The notes by which a process describes its end of each connection, so that the command can
 * compare the two. Each comes with the stack of the call that it is about.
 */
#pragma once

#include <netinet/in.h>

#include "common/util/base.h"

enum findings_end_kind {
    FINDINGS_END_RECEIVES = 1, /* it has reached RTR, or has changed what it set there */
    FINDINGS_END_SENDS,        /* likewise for RTS */
    FINDINGS_END_READS,        /* it has more Reads and atomics under way than ever before */
    FINDINGS_END_EVIDENCE,     /* Verbena's device has met a mistake of the note's rule */
    FINDINGS_END_CLOSED,
};

/* A note ends after the member of the union that its kind has. */
struct findings_end {
    uint32_t kind;
    uint32_t id;   /* of the end, within its process: a QP that is reset becomes another */
    uint64_t time; /* util_now */
    union {
        struct findings_path {
            uint32_t qp, peer_qp;
            uint32_t type; /* enum ibv_qp_type */
            uint32_t mtu;  /* in bytes */
            uint32_t rq_psn, max_dest_rd_atomic;
            uint32_t has_grh;
            uint16_t lid, peer_lid;
            struct in6_addr gid, peer_gid;
        } receives;
        struct findings_sending {
            uint32_t sq_psn, max_rd_atomic;
        } sends;
        uint32_t reads;
        char evidence[256];
    };
};
