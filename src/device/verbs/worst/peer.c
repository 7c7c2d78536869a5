/* What the worst device does with a peer's Writes, Reads and atomics. */
#include "common/util/sys.h"
#include "device/verbs/worst/internal.h"

/* A QP's first few pauses are long, and then only one chance in so many is taken. */
enum {
    EAGER_ANSWER_DELAYS = 8,
    EAGER_WRITE_PAUSES = 256,
    SAMPLE = 64,
};
#define FIRST_ANSWER_DELAY (2 * UTIL_MS)
#define ANSWER_DELAY (50 * UTIL_US)
#define WRITE_PAUSE (50 * UTIL_US)

enum {
    LAST_WORD = 8,
    CACHE_LINE = 64,
};

UTIL_OUT_OF_LINE enum verbs_refusal worst_map_remote(struct verbs_qp *qp, uint32_t rkey,
                                                     void *memory, uint64_t length, unsigned access)
{
    struct verbs_key *key = verbs_key_find(qp->device, rkey);
    struct verbs_mr *mr = verbs_key_region(key);

    if (rkey != key->key &&
        !verbs_forgive(qp, NULL, mr, VERBS_SWAPPED_KEY,
                       "the peer was given the region's lkey 0x%08x in place of its rkey 0x%08x",
                       key->lkey, key->key))
        return VERBS_NO_SUCH_KEY;
    worst_show_range(worst_recv_cq(qp), (uintptr_t)memory, length);
    if (verbs_cq(qp->ibv.send_cq) != worst_recv_cq(qp))
        worst_show_range(verbs_cq(qp->ibv.send_cq), (uintptr_t)memory, length);
    worst_touch(qp->device, qp, memory, length,
                access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) ? NOTICE_PEER_WRITES
                                                                              : NOTICE_PEER_READS);
    return VERBS_ALLOWED;
}

UTIL_OUT_OF_LINE bool worst_place_write(struct verbs_qp *qp, char *to, const char *from,
                                        uint32_t length)
{
    if (!qp->device->worst.scramble || length <= LAST_WORD)
        return verbs_place(to, from, length);
    uint32_t left = length - LAST_WORD, count = qp->worst->writes++;

    if (!verbs_place(to + left, from + left, LAST_WORD))
        return false;
    /* Asleep, so that a thread which spins on the last byte runs even if it needs this CPU. */
    if (count < EAGER_WRITE_PAUSES || count % SAMPLE == 0) {
        struct timespec pause = util_timespec(WRITE_PAUSE);

        util_syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, (long)&pause, 0, 0);
    }
    while (left) {
        uint32_t step = (left - 1) % CACHE_LINE + 1;

        left -= step;
        if (!verbs_place(to + left, from + left, step))
            return false;
    }
    return true;
}

void worst_answer(struct engine_timer *timer)
{
    struct worst_qp *worst = UTIL_CONTAINER(timer, struct worst_qp, answer);

    worst->answering = true;
    worst->qp->transport->resume(worst->qp);
    worst->answering = false;
}

/* Only Reads that wait for their answers together can be seen to exceed the depth. */
UTIL_OUT_OF_LINE bool worst_delays_responses(struct verbs_qp *qp)
{
    struct worst_qp *worst = qp->worst;

    if (worst->answer.armed)
        return true;
    if (worst->answering || qp->ibv.qp_type != IBV_QPT_RC || qp->state == IBV_QPS_ERR ||
        qp->attr.max_dest_rd_atomic >= verbs_limit(qp->device, PROFILE_MAX_RD_ATOM))
        return false;
    uint32_t count = worst->answers++;

    if (count >= EAGER_ANSWER_DELAYS && count % SAMPLE)
        return false;
    engine_timer_set(qp->engine, &worst->answer,
                     engine_now(qp->engine) +
                         (count < EAGER_ANSWER_DELAYS ? FIRST_ANSWER_DELAY : ANSWER_DELAY));
    return true;
}
