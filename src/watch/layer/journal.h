/* The layer's only calls to the journal, which the commands trace and check read. */
#pragma once

#include "watch/journal/journal.h"
#include "watch/layer/internal.h"

#pragma GCC visibility push(hidden)

/* Open, if there is a collector, before any observer starts. */
extern struct journal watch_journal;

/* With watch.lock. */
void watch_journal_add(struct watch_object *object);
void watch_journal_update(struct watch_object *object);
void watch_journal_remove(struct watch_object *object);
void watch_journal_event(const struct watch_qp *qp, enum ibv_event_type event);

void watch_journal_call(const struct watch_call *call);

#pragma GCC visibility pop

static inline bool watch_journal_has_timeline(void)
{
    return journal_wants(&watch_journal, JOURNAL_WANT_TIMELINE);
}

static UTIL_INLINE void watch_journal_posted(const struct watch_qp *qp,
                                             const struct watch_request *request, uint32_t depth)
{
    if (qp->object.journal)
        journal_posted(qp->object.journal, request->opcode, (uint32_t)request->length, depth);
}

static UTIL_INLINE void watch_journal_sent(const struct watch_qp *qp,
                                           const struct watch_request *request, enum watch_end end,
                                           const struct watch_completion *by, uint32_t outstanding)
{
    if (!qp->object.journal)
        return;
    bool own = end == WATCH_END_COMPLETED;
    struct journal_request entry = {
        .wr_id = request->wr_id,
        .posted = request->posted,
        .completed = by ? by->time : util_now(),
        .remote_address = request->remote_address,
        .rkey = request->rkey,
        .length = (uint32_t)request->length,
        .vendor_error = own && by->wc->status ? by->wc->vendor_err : 0,
        .opcode = request->opcode,
        .flags = request->flags,
        .status = own  ? (uint8_t)by->wc->status
                  : by ? IBV_WC_SUCCESS
                       : JOURNAL_UNFINISHED,
        .in_doubt = own && by->in_doubt,
    };

    journal_sent(qp->object.journal, &entry, outstanding);
}

static UTIL_INLINE void watch_journal_received(const struct watch_completion *by, uint64_t posted,
                                               uint64_t length, uint32_t outstanding)
{
    const struct ibv_wc *wc = by->wc;

    if (!by->qp->object.journal)
        return;
    struct journal_request entry = {
        .wr_id = wc->wr_id,
        .posted = posted,
        .completed = by->time,
        .length = wc->status ? (uint32_t)length : wc->byte_len,
        .vendor_error = wc->status ? wc->vendor_err : 0,
        .opcode = wc->status ? IBV_WC_RECV : (uint8_t)wc->opcode,
        .status = (uint8_t)wc->status,
    };

    journal_received(by->qp->object.journal, &entry, outstanding);
}
