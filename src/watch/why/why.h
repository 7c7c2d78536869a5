/* What a process waits for: its snapshot at two moments, and what follows from them. */
#pragma once

#include <infiniband/verbs.h>
#include <stdio.h>

#include "common/snapshot/silence.h"
#include "common/util/table.h"

/* A copy of every block. Each kind's are in the order of their ids. */
struct why_sample {
    void *blocks[SNAPSHOT_KINDS];
    size_t counts[SNAPSHOT_KINDS];
    uint64_t time;
};

/* What the program's own threads were seen to do. All zeros is "not known". */
struct why_threads {
    unsigned count;
    bool all_asleep;       /* each was inside a call that waits or that stops the process */
    bool works;            /* at some look one ran, or slept for a time of its own choosing */
    bool polls_unknown;    /* one sleeps on descriptors that we may not see */
    struct util_table fds; /* those that a thread sleeps on; the values mean nothing */
    bool destroying_id;    /* a thread waits in rdma_destroy_id */
};

/* In these, `before` is `now` for an object that is new. No pointer is NULL unless it says so. */

struct why_channel {
    const struct snapshot_channel *now, *before;
    bool asleep;   /* a thread was inside one call that reads an event, all along */
    bool blocked;  /* a thread is inside that call, or keeps making it */
    bool awaited;  /* that, or a thread sleeps on its descriptor */
    bool can_wake; /* one of its CQs is armed or has an event, or the program looks after one */
    uint64_t outstanding; /* requests of all its CQs that will complete */
};

struct why_cq {
    const struct snapshot_cq *now, *before;
    const struct snapshot_port *port;
    struct why_channel *channel; /* or NULL */
    bool polled;                 /* between the samples */
    bool awaited;                /* polled, or its channel is awaited */
    bool still;                  /* nothing came or went between the samples */
    uint32_t held;               /* on an adapter, those that should have come */
    uint32_t sends_held;
    uint64_t receives, sends; /* that are outstanding, and will complete here */
    unsigned live_qps;        /* those that can still give it a completion */
    bool unseen_posts;
    bool hears_others;         /* it has receives that another process or thread may send to */
    const struct why_qp *full; /* or NULL: it sends to this CQ, and keeps refusing posts */
};

struct why_qp {
    const struct snapshot_qp *now, *before;
    const struct snapshot_port *port;
    struct why_cq *send_cq, *recv_cq; /* or NULL */
    const struct snapshot_rq *rq;     /* its own, or its SRQ's */
    uint32_t signalled;               /* of the requests from `freed` up to `posted` */
    uint32_t oldest;                  /* the first that is not known to be done */
    uint32_t oldest_signalled;        /* from there on; `posted` if there is none */
    bool peer_is_dead;                /* gone, in error, connected elsewhere, or stopped */
    bool flagged;                     /* a finding is about it */
    struct {
        enum snapshot_sight sight;
        pid_t pid;
        bool stopped, idle;
        bool turned_away; /* the last that it did with a message was to find no receive */
        bool sending;     /* on an adapter: it has sent more than this QP has had receives for */
        uint8_t state;
        uint32_t number, receives;
    } peer;
};

/* From the likeliest cause of a hang to the least. */
enum why_rank {
    WHY_UNACKED_EVENT,
    WHY_DEVICE_FAILED,
    WHY_CQ_OVERRUN,
    WHY_PEER_HAS_NO_RECEIVE,
    WHY_MET_NO_RECEIVE,
    WHY_PEER_SILENT,
    WHY_QP_ERROR,
    WHY_QP_NOT_READY,
    WHY_CQ_NOT_ARMED,
    WHY_SOLICITED_ONLY,
    WHY_NOTHING_SIGNALLED,
    WHY_WRONG_CHANNEL,
    WHY_CQ_NOT_POLLED,
    WHY_NO_RECEIVE,
    WHY_PACKETS_DROPPED,
    WHY_NOT_ACCEPTED,
    WHY_UNREAD_CM_EVENT,
    WHY_PEER_DEAD,
    WHY_NOTICED_ERROR,
    WHY_NOTHING_POSTED,
    WHY_RANKS,
};

/* One for all objects of a process that have the same rank and cause. */
struct why_finding {
    enum why_rank rank;
    enum snapshot_cause cause; /* SNAPSHOT_CAUSES if it is not about a peer's silence */
    const struct why_process *process;
    const struct why_qp *qp; /* the first, or NULL */
    const struct why_cq *cq; /* likewise */
    unsigned count;
    char text[1024];
};

struct why_process {
    pid_t pid;
    char command[64];
    bool stopped;
    struct snapshot_view view; /* its memory is NULL if the process has opened no device */
    struct why_sample before, now;
    struct why_threads threads;
    const struct util_table *served; /* or NULL: the peers' QPs whose message is being worked on */

    /* why_judge fills in the rest. */
    bool judged;
    struct snapshot_peers peers; /* only while it runs */
    struct why_channel *channels;
    struct why_cq *cqs;
    struct why_qp *qps;
    size_t channel_count, cq_count, qp_count;
    bool busy; /* something was posted or completed between the samples */
    const struct snapshot_cm_id *listener; /* one of them, or NULL */
    struct why_finding *findings;
    size_t finding_count;
};

struct why_report {
    pid_t pid; /* that was asked about */
    struct why_process *processes;
    size_t count;
    struct util_table served; /* its processes point here */
    char problem[512];
};

/*
 * Finds the process, or those below it, and watches them for up to a second. Returns false, with
 * `problem` set, if there is nothing to judge. The report must be freed either way.
 */
bool why_examine(struct why_report *report, pid_t pid);
void why_report_free(struct why_report *report);

void why_print_text(const struct why_report *report, FILE *out);
void why_print_json(const struct why_report *report, FILE *out);

/* The steps of why_examine that read no /proc, unless `others` asks for peers there. */

/* Replaces the sample. Returns false if the snapshot is damaged. */
bool why_sample_take(struct why_sample *sample, const struct snapshot_view *view, uint64_t now);
void why_judge(struct why_process *processes, size_t count, bool others);
void why_process_free(struct why_process *process);
