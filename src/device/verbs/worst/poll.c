/* Polling and arming: data shows, failures get their junk, and completions fall into the gap. */
#include "device/verbs/worst/internal.h"

/*
 * How long arming waits for a completion: one that follows from a post is worth longer. A wait
 * that brings none makes the next shorter, so a CQ loses only a few milliseconds in all.
 */
#define FIRST_WAIT (8 * UTIL_MS)
enum {
    SHORTER_WITHOUT_POST = 16
};

/*
 * A peer may send seldom. So a device waits longer in its first gap, and for a CQ whose program has
 * been seen to arm and then sleep without polling, until it has spent this much on that.
 */
#define FIRST_OVERTIME (16 * UTIL_MS)
#define MOST_OVERTIME (256 * UTIL_MS)

void worst_poll_init(struct worst_cq *worst, uint64_t seed)
{
    worst->patience = FIRST_WAIT;
    worst->random = seed;
}

/* ibv_poll_cq(3): only wr_id, status, qp_num and vendor_err are valid in a failed completion. */
static void fill_with_junk(struct worst_cq *worst, struct ibv_wc *wc)
{
    uint64_t first = util_seeded(&worst->random), second = util_seeded(&worst->random);

    /* No opcode has the bit 0x40, and the test for a receive gives the wrong answer. */
    wc->opcode = (enum ibv_wc_opcode)((~wc->opcode & IBV_WC_RECV) | 0x40 | (first & 0x3f));
    wc->byte_len = (uint32_t)(first >> 32) | 1U << 31;
    wc->wc_flags = (unsigned)(first >> 8 & 0xff) | IBV_WC_WITH_IMM;
    wc->pkey_index = (uint16_t)(first >> 16) | 0x8000;
    wc->imm_data = (uint32_t)second | 1;
    wc->src_qp = (uint32_t)(second >> 32) | 1U << 31;
    wc->slid = (uint16_t)(second >> 8) | 0x8000;
    wc->sl = (uint8_t)(second >> 24) | 0x80;
    wc->dlid_path_bits = (uint8_t)(second >> 40) | 0x80;
}

static int poll_locked(struct verbs_cq *cq, int count, struct ibv_wc *wc, uint64_t *stamp)
{
    struct worst_cq *worst = cq->worst;
    uint64_t last;

    worst->careless &= !cq->arming;
    if (verbs_cq_is_empty(cq)) {
        bool may_arm_next = cq->ibv.channel && !cq->arming && !cq->overrun;

        worst_note_empty_poll();
        engine_poll(cq->engine);
        /* What this poll has brought about comes just too late for it. */
        if (may_arm_next) {
            worst->found_empty = true;
            verbs_cq_take(cq, 0, NULL, NULL); /* `why` counts the poll */
            return 0;
        }
    }
    int taken = verbs_cq_take(cq, count, wc, &last);

    if (taken <= 0)
        return taken;
    if (stamp)
        *stamp = last;
    worst_show_until(cq, last);
    for (int i = 0; i < taken; i++)
        if (wc[i].status != IBV_WC_SUCCESS)
            fill_with_junk(worst, &wc[i]);
    return taken;
}

UTIL_OUT_OF_LINE int worst_poll(struct verbs_cq *cq, int count, struct ibv_wc *wc, uint64_t *stamp)
{
    engine_lock_to_poll(cq->engine);
    int taken = poll_locked(cq, count, wc, stamp);
    engine_unlock(cq->engine);
    return taken;
}

/* Returns false if the time ran out. */
static bool await_completion(struct verbs_cq *cq, uint64_t deadline)
{
    while (!cq->arming && verbs_cq_is_empty(cq)) {
        if (util_now() >= deadline)
            return false;
        worst_note_empty_poll();
        engine_poll(cq->engine);
        /* The program's other threads may be about to cause the completion. */
        engine_unlock(cq->engine);
        engine_lock_to_poll(cq->engine);
    }
    return true;
}

static bool await_in_overtime(struct verbs_cq *cq, bool careless)
{
    uint64_t *spent = &cq->object.device->worst_state.overtime, start = util_now();

    if (!cq->worst->found_empty || *spent >= MOST_OVERTIME || (*spent && !careless))
        return false;
    bool came =
        await_completion(cq, start + (careless ? (MOST_OVERTIME - *spent) / 2 : FIRST_OVERTIME));

    *spent += util_now() - start;
    return came;
}

static void wait_in_gap(struct verbs_cq *cq)
{
    struct worst_cq *worst = cq->worst;
    bool posted = worst->posted, careless = worst->careless;
    uint64_t wait = posted ? worst->patience : worst->patience / SHORTER_WITHOUT_POST;

    worst->careless = false;
    if (await_completion(cq, util_now() + wait))
        return;
    worst->patience -= posted ? worst->patience * 3 / 4 : worst->patience / 8;
    worst->careless = !await_in_overtime(cq, careless);
}

void worst_before_arming(struct verbs_cq *cq)
{
    engine_lock(cq->engine);
    if (cq->worst->posted || cq->worst->found_empty)
        wait_in_gap(cq);
    cq->worst->posted = cq->worst->found_empty = false;
    engine_unlock(cq->engine);
}
