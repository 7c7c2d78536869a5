/* The insides of a CQ, which are private to verbs. */
#pragma once

#include "device/verbs/objects.h"

struct verbs_cqe {
    struct ibv_wc wc;
    struct verbs_sq *sq; /* polling this entry frees that queue's slots... */
    uint32_t sq_end;     /* ...up to this index */
};

enum verbs_arming {
    VERBS_UNARMED = SNAPSHOT_UNARMED,
    VERBS_ARMED_SOLICITED = SNAPSHOT_ARMED_SOLICITED,
    VERBS_ARMED = SNAPSHOT_ARMED,
};

struct verbs_cq {
    union {
        struct ibv_cq ibv;
        struct ibv_cq_ex ex;
    };
    struct verbs_object object;
    struct engine *engine;
    struct verbs_lane *lane;
    struct snapshot_cq *shown;
    struct worst_cq *worst; /* NULL except on the worst device */
    struct verbs_cqe *entries;
    uint64_t *stamps; /* beside the entries, if the program or the worst device needs timestamps */
    uint32_t mask, head, tail;
    uint32_t capacity;
    uint32_t solicited_end;   /* the index after the last solicited entry */
    uint32_t purged_end;      /* while there are purges: none concerns an entry from here on */
    struct util_table purges; /* by QP number: see purge.c */
    enum verbs_arming arming;
    bool overrun, ignore_overrun;
    bool unreported; /* the newest entry came after the last event */
    bool late_event; /* the last event came on arming */
    struct util_list lane_node;
    struct util_list channel_node; /* the channel's lock guards this and the next two */
    uint32_t events_queued, events_read;
    struct { /* an event waits for `count` completions, but no longer than `period` µs */
        uint16_t count, period;
        uint32_t held; /* completions that are waiting for the event */
        struct engine_timer timer;
    } moderation;
    /* The extended interface: the entry between ibv_start_poll and ibv_end_poll. */
    pthread_mutex_t poll_lock;
    struct ibv_wc current;
    uint64_t current_stamp;
};

VERBS_FROM_HANDLE(cq, ibv_cq)

/* cq.c */

void verbs_cq_overrun(struct verbs_cq *cq, struct verbs_qp *qp) UTIL_COLD;
/* A completion that the CQ is armed for has come: raises the event, when moderation lets it. */
void verbs_cq_fire(struct verbs_cq *cq);

/* The entry for the next completion of `qp`, to fill in and then push; NULL after an overrun. */
static UTIL_INLINE struct verbs_cqe *verbs_cq_reserve(struct verbs_cq *cq, struct verbs_qp *qp)
{
    if (UTIL_UNLIKELY(cq->tail - cq->head == cq->capacity || cq->overrun)) {
        verbs_cq_overrun(cq, qp);
        if (cq->overrun)
            return NULL;
    }
    return &cq->entries[cq->tail & cq->mask];
}

static UTIL_INLINE void verbs_cq_push(struct verbs_cq *cq, bool solicited)
{
    if (UTIL_UNLIKELY(cq->stamps != NULL))
        cq->stamps[cq->tail & cq->mask] = engine_now(cq->engine);
    cq->tail++;
    cq->shown->added++;
    cq->unreported = true;
    if (solicited)
        cq->solicited_end = cq->tail;
    engine_note_completion(cq->engine);
    if (UTIL_UNLIKELY(cq->arming == VERBS_ARMED || (cq->arming && solicited)))
        verbs_cq_fire(cq);
}

/* Without the lock: verbs_poll_cq, and the timestamp of the last completion. */
int verbs_cq_poll(struct verbs_cq *cq, int count, struct ibv_wc *wc, uint64_t *stamp);

/* Its two steps, for the worst device. */
bool verbs_cq_is_empty(struct verbs_cq *cq);
int verbs_cq_take(struct verbs_cq *cq, int count, struct ibv_wc *wc, uint64_t *stamp);

/* purge.c */

/*
 * Removes a QP's completions, or only those that failed. The rest no longer refer to the QP. That
 * is only noted: while cq->purges is not empty, call one of the next two before using an entry.
 */
void verbs_cq_purge(struct verbs_cq *cq, const struct verbs_qp *qp, bool only_failed);
/* Moves the head to the first entry that stays. */
void verbs_cq_skip_purged(struct verbs_cq *cq) UTIL_COLD;
/* Carries out every purge. */
void verbs_cq_compact(struct verbs_cq *cq) UTIL_COLD;
