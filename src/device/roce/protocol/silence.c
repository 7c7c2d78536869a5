/* When a request's retries run out: the evidence for the verdict, and the failure. */
#include "device/roce/protocol/protocol.h"
#include "device/verbs/notice.h"
#include "device/verbs/verdict.h"

/* The last tries of a large packet that a small one accompanies. */
enum {
    PROBED_TRIES = 2
};

static const struct verbs_wqe *oldest(const struct roce_qp *qp)
{
    return verbs_sq_at(qp->verbs, verbs_sq_head(qp->verbs));
}

/* In the middle of the try, so that its answer shares no batch with a Read's large response. */
void roce_plan_probe(struct roce_qp *qp, uint64_t try_lasts)
{
    struct roce_requester *requester = &qp->requester;

    if (requester->timeouts <= 1)
        requester->size_probes = 0;
    if (util_explaining && requester->timeouts + PROBED_TRIES > qp->verbs->attr.retry_cnt &&
        oldest(qp)->length > ROCE_MIN_MTU)
        requester->probe_time = qp->engine->time + try_lasts / 2;
}

/* An empty Write at a PSN that is already acknowledged is not run, only acknowledged again. */
bool roce_elicit_ack(struct roce_qp *qp)
{
    struct roce_sender sender = roce_choose(qp);
    struct roce_burst burst;

    if (sender.link->lossless || roce_room(sender, qp, 0) < 0)
        return false;
    roce_burst_init(&burst, qp, qp->service | VERBENA_OP_WRITE_ONLY, qp->requester.unacked_psn - 1);
    burst.packet.ack_request = true;
    roce_emit(sender, qp, &burst);
    return true;
}

/* Only a small packet can tell whether the way is closed to large ones alone. */
void roce_probe_size(struct roce_qp *qp)
{
    struct roce_requester *requester = &qp->requester;

    requester->probe_time = 0;
    if (requester->timeouts && !requester->psn_differs && roce_elicit_ack(qp) &&
        !requester->size_probes++)
        requester->stale_answers = 0;
}

static struct snapshot_evidence evidence_of(const struct roce_qp *qp, enum roce_silence silence)
{
    const struct roce_requester *requester = &qp->requester;

    return (struct snapshot_evidence){
        .answered = requester->answered || qp->responder.has_heard,
        .peer_gone = silence == ROCE_PEER_GONE,
        .psn_differs = requester->psn_differs && !requester->answered,
        .peer_psn = requester->peer_epsn,
        .probes = !requester->size_probes                              ? SNAPSHOT_NOT_PROBED
                  : requester->stale_answers >= requester->size_probes ? SNAPSHOT_PROBES_ANSWERED
                  : requester->stale_answers                           ? SNAPSHOT_NOT_PROBED
                                                                       : SNAPSHOT_PROBES_LOST,
    };
}

void roce_give_up(struct roce_qp *qp, enum roce_silence silence)
{
    struct verbs_qp *verbs = qp->verbs;
    struct util_endpoint_text peer = util_address_text(&qp->peer->address);

    if (qp->peer->obstacle && silence != ROCE_PEER_GONE) {
        verbs_sq_done(verbs,
                      verbs_send_failed(verbs, oldest(qp), IBV_WC_GENERAL_ERR,
                                        "nothing can go to %s: %s", peer.text, qp->peer->obstacle));
        return;
    }
    struct snapshot_evidence evidence = evidence_of(qp, silence);
    struct snapshot_verdict verdict = verbs_judge_silence(verbs, evidence);

    if (evidence.psn_differs)
        verbs_notice(verbs, oldest(qp), NOTICE_PATH_MISMATCH,
                     "this QP's sq_psn is %u, and the peer expects PSN %u",
                     qp->requester.unacked_psn & VERBENA_PSN_MASK, qp->requester.peer_epsn);
    verbs_sq_done(
        verbs, verbs_send_failed(
                   verbs, oldest(qp), IBV_WC_RETRY_EXC_ERR,
                   "QP 0x%06x at %s never acknowledged PSN %u (timeout %u, retry_cnt %u); %s",
                   verbs->attr.dest_qp_num, peer.text, qp->requester.unacked_psn & VERBENA_PSN_MASK,
                   verbs->attr.timeout, verbs->attr.retry_cnt, verdict.text));
}
