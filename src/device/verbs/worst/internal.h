/* What the files of the worst device share. */
#pragma once

#include "common/util/intervals.h"
#include "common/util/random.h"
#include "device/verbs/internal.h"
#include "device/verbs/worst/worst.h"

/* Of a longer message, only the end is withheld. */
#define WORST_MOST_OF_MESSAGE (16U << 20)

/* Bytes that have arrived, and are not yet in the program's memory. */
struct worst_data {
    struct util_list node;
    uint64_t time;           /* when its request finished */
    uint32_t offset, length; /* within the message */
    uint32_t capacity;
    uint32_t count;
    bool indexed; /* its pieces are in its CQ's `index` */
    struct worst_piece {
        struct verbs_mr *mr; /* NULL if the bytes have nowhere to go */
        struct util_interval range;
    } pieces[VERBS_MAX_SGE];
    char bytes[];
};

struct worst_cq {
    /* stage.c */
    struct util_list withheld; /* in the order of their completions */
    uint32_t withheld_count;
    size_t withheld_bytes;
    struct util_interval *index; /* the pieces that were withheld when a range was last shown */

    /* poll.c. The flags tell what has happened since the CQ was last armed. */
    bool posted, found_empty;
    bool careless; /* no completion came in the gap, and no poll or post followed while armed */
    uint64_t patience, random;
};

static inline struct verbs_cq *worst_recv_cq(const struct verbs_qp *qp)
{
    return qp->rq && qp->rq->cq ? qp->rq->cq : verbs_cq(qp->ibv.recv_cq);
}

/* Tells the rules that the device is about to use the program's bytes. `qp` may be NULL. */
static inline void worst_touch(const struct verbs_device *device, struct verbs_qp *qp,
                               const void *memory, size_t length, enum notice_touch how)
{
    const struct notice_listener *listener = verbs_listener(device);

    if (listener)
        listener->touching(qp ? &qp->ibv : NULL, memory, length, how);
}

/* doorbell.c */

void worst_doorbell_init(struct worst_qp *worst);
void worst_doorbell_stop(struct worst_qp *worst);
/* The calling thread has found a CQ empty. */
void worst_note_empty_poll(void);

/* peer.c */

void worst_answer(struct engine_timer *timer);

/* poll.c */

void worst_poll_init(struct worst_cq *worst, uint64_t seed);

/* withhold.c */

/* Forgets the messages that are under way. */
void worst_abandon(struct worst_qp *worst);

/* stage.c */

/* An empty block for at least `capacity` bytes, or NULL. */
struct worst_data *worst_take_block(struct verbs_device *device, uint32_t capacity);
void worst_return_block(struct verbs_device *device, struct worst_data *data);
/* Frees the oldest of the returned blocks, until at most `most` bytes are left. */
void worst_trim_spare_blocks(struct verbs_device *device, size_t most);
/* Keeps data whose pieces are filled in, until the CQ's next completion or a later one is polled.
 */
void worst_withhold(struct verbs_cq *cq, struct worst_data *data);
/* Places the data whose requests finished by this time. */
void worst_show_until(struct verbs_cq *cq, uint64_t time);
/* Places what belongs in this range, and what came before it. `cq` may be NULL. */
void worst_show_range(struct verbs_cq *cq, uintptr_t address, uint64_t length);
