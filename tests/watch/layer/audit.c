#include "audit.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "watch/layer/observer.h"

#define REQUIRE(condition) ((condition) ? (void)0 : broken(#condition))

WATCH_DECLARE_OBSERVER(audit);

static _Thread_local char log_text[1024], told[1024];
static _Atomic uint64_t posts, releases, pairs;

static void broken(const char *condition)
{
    fprintf(stderr, "audit: %s is false\n", condition);
    abort();
}

static void posting(struct watch_queue *queue, struct watch_request *request)
{
    uint64_t *mark = watch_request_room(&audit, request);

    REQUIRE(!*mark && queue->lock.holder == watch_thread());
    *mark = request->sequence + 1;
    posts++;
}

static bool fits(const struct watch_request *request, const struct ibv_wc *wc)
{
    switch (request->opcode) {
    case WATCH_WR_RECV:
        return wc->opcode == IBV_WC_RECV_RDMA_WITH_IMM ||
               (wc->opcode == IBV_WC_RECV && wc->byte_len <= request->length);
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
        return wc->opcode == IBV_WC_RDMA_WRITE;
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM:
        return wc->opcode == IBV_WC_SEND;
    case IBV_WR_RDMA_READ:
        return wc->opcode == IBV_WC_RDMA_READ && wc->byte_len == request->length;
    default:
        return !(wc->opcode & IBV_WC_RECV);
    }
}

static void released(struct watch_queue *queue, struct watch_request *request, enum watch_end end,
                     const struct watch_completion *by)
{
    static const char *const ends[] = {"done",  "implied",   "refused", "flushed",
                                       "reset", "destroyed", "lost"};
    uint64_t *mark = watch_request_room(&audit, request);
    size_t used = strlen(log_text);
    bool own = end == WATCH_END_COMPLETED;

    REQUIRE(*mark == request->sequence + 1 && queue->lock.holder == watch_thread());
    REQUIRE(!by == (end > WATCH_END_IMPLIED));
    REQUIRE(!own || (by->wc->wr_id == request->wr_id && (by->wc->status || fits(request, by->wc))));
    REQUIRE(end != WATCH_END_IMPLIED || !(request->flags & IBV_SEND_SIGNALED));
    *mark = 0;
    releases++;
    pairs += own;
    snprintf(log_text + used, sizeof(log_text) - used, "%s%s%" PRIu64 " %s", used ? ", " : "",
             queue->kind == WATCH_SEND_QUEUE ? "" : "r", request->wr_id,
             own && by->wc->status ? "failed" : ends[end]);
}

static void exiting(void)
{
    uint64_t left = 0;

    watch_for_each (qp, WATCH_QP, struct watch_qp)
        left += watch_outstanding(&qp->send) + watch_outstanding(&qp->receive);
    watch_for_each (srq, WATCH_SRQ, struct watch_srq)
        left += watch_outstanding(&srq->queue);
    fprintf(stderr,
            "audit: paired %" PRIu64 ", unpaired %" PRIu64 ", lost %" PRIu64 ", missing %" PRIu64
            "\n",
            pairs, watch.unpaired_completions, watch.lost_requests + watch.lost_objects,
            posts - releases - left);
}

static void after_fork(bool in_child)
{
    if (in_child)
        posts = releases = pairs = 0;
}

WATCH_OBSERVER(audit) = {
    .room = {[WATCH_REQUEST] = sizeof(uint64_t)},
    .posting = posting,
    .released = released,
    .exiting = exiting,
    .after_fork = after_fork,
};

const char *audit_log(void)
{
    memcpy(told, log_text, sizeof(told));
    log_text[0] = '\0';
    return told;
}

const struct watch *audit_watch(void)
{
    return &watch;
}

void *audit_find(const void *handle)
{
    return watch_map_get(&watch.handles, (uintptr_t)handle);
}

void *audit_find_mr(struct ibv_context *context, uint32_t key, int remote)
{
    return watch_find_mr(audit_find(context), key, remote);
}

int audit_look(struct ibv_cq *cq, struct ibv_wc *first, int most)
{
    WATCH_HOLD(&watch.lock);

    return watch_cq_look(audit_find(cq), first, most);
}

int audit_waits(void)
{
    WATCH_HOLD(&watch.lock);
    int count = 0;

    util_list_for_each (wait, &watch_waits, struct watch_wait, node)
        count++;
    return count;
}
