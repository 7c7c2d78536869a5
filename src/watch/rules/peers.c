/* Follows each QP's connection: tells the command of it, and finds a peer in this process. */
#include "watch/rules/peers.h"

#include <stdio.h>
#include <string.h>

#include "common/util/clock.h"
#include "common/util/hash.h"
#include "common/util/table.h"
#include "watch/layer/observer.h"
#include "watch/rules/origin.h"

enum {
    RECENT_RKEYS = 4,
    PSN_MASK = 0xffffff,
};

struct end {
    /* Written with watch.lock. */
    _Atomic uint32_t id; /* 0 while the command does not know it */
    const struct rules_stack *_Atomic connected;
    const struct rules_stack *terms; /* its last rdma_connect or rdma_accept */
    struct watch_qp *_Atomic peer;
    uint64_t key; /* in `unpaired`, or 0 */
    struct findings_path path;
    bool sends;

    /* Written with the send queue's lock. */
    uint32_t newest_rkey;
    struct {
        _Atomic uint32_t rkey;
        const struct rules_stack *_Atomic posted;
    } rkeys[RECENT_RKEYS];
};

/* With watch.lock. */
static struct {
    struct util_table unpaired;
    uint32_t last_id;
} ends;

static WATCH_THREAD_LOCAL bool getting_cm_event;

WATCH_DECLARE_OBSERVER(peers);

static struct end *end_of(const struct watch_qp *qp)
{
    return watch_room(&peers, &qp->object);
}

struct watch_qp *rules_local_peer(const struct watch_qp *qp)
{
    struct watch_qp *peer = end_of(qp)->peer;

    return peer && end_of(peer)->peer == qp ? peer : NULL;
}

const struct rules_stack *rules_connected_at(const struct watch_qp *qp)
{
    return end_of(qp)->connected ?: rules_origin(&qp->object);
}

const struct rules_stack *rules_rkey_posted_at(const struct watch_qp *qp, uint32_t rkey)
{
    const struct end *end = qp ? end_of(qp) : NULL;

    for (unsigned i = 0; end && i < RECENT_RKEYS; i++)
        if (end->rkeys[i].rkey == rkey)
            return end->rkeys[i].posted;
    return NULL;
}

bool rules_note_end(const struct watch_qp *qp, enum rule_id rule, const struct rules_stack *stack,
                    struct findings_end *note, size_t size)
{
    note->id = end_of(qp)->id;
    note->time = util_now();
    if (!note->id)
        return false;
    size += offsetof(struct findings_end, receives);
    if (note->kind == FINDINGS_END_CLOSED ? rules_closing_note(rule, note, size)
                                          : rules_note(rule, stack, note, size))
        return true;
    for (enum rule_id each = RULE_READ_DEPTH; each <= RULE_PATH_MISMATCH; each++)
        rules_not_applied(each, "a process made too many connections for all to be compared");
    return false;
}

void rules_report_evidence(const struct watch_qp *qp, enum rule_id rule,
                           const struct rules_stack *posted, const char *text)
{
    struct findings_end note = {.kind = FINDINGS_END_EVIDENCE};

    snprintf(note.evidence, sizeof(note.evidence), "%s", text);
    if (!rules_note_end(qp, rule, posted, &note, sizeof(note.evidence)))
        rules_report(rule, RULE_ERROR,
                     RULES_STACKS({"posted", posted}, {"connected", rules_connected_at(qp)}),
                     "QP 0x%06x: %s", qp->number, text);
}

/* A peer in this process */

/* Names one direction of a connection. */
static uint64_t key_of(const struct watch_qp *qp, bool reverse)
{
    bool iwarp = qp->object.context->device->is_iwarp;
    const uint32_t numbers[] = {iwarp ? qp->local_port : qp->number,
                                iwarp ? qp->peer_port : qp->peer_qp};
    const uint16_t lids[] = {qp->lid, qp->attr.ah_attr.dlid};
    const struct in6_addr *addresses[] = {&qp->local, &qp->peer};
    uint64_t key = 0;

    for (unsigned i = 0; i < 2; i++) {
        unsigned side = i ^ reverse;
        uint64_t halves[2] = {lids[side]};

        if (iwarp || qp->attr.ah_attr.is_global)
            memcpy(halves, addresses[side], sizeof(halves));
        key = util_mix(util_mix(util_mix(key, numbers[side]), halves[0]), halves[1]);
    }
    return key | 1;
}

static void unlist(struct watch_qp *qp)
{
    struct end *end = end_of(qp);

    if (end->key && util_table_get(&ends.unpaired, end->key) == qp)
        util_table_remove(&ends.unpaired, end->key);
    end->key = 0;
}

static void find_local_peer(struct watch_qp *qp)
{
    struct end *end = end_of(qp);

    if (end->peer)
        return;
    unlist(qp);
    end->key = key_of(qp, false);
    if (util_table_put(&ends.unpaired, end->key, qp))
        return;
    struct watch_qp *peer = util_table_get(&ends.unpaired, key_of(qp, true));

    if (!peer)
        return;
    unlist(qp);
    unlist(peer);
    end->peer = peer;
    end_of(peer)->peer = qp;
}

/* Notes for the command */

static struct findings_path path_of(const struct watch_qp *qp)
{
    const struct ibv_qp_attr *attr = &qp->attr;

    return (struct findings_path){.qp = qp->number,
                                  .peer_qp = qp->peer_qp,
                                  .type = qp->type,
                                  .mtu = 128U << attr->path_mtu,
                                  .rq_psn = attr->rq_psn & PSN_MASK,
                                  .max_dest_rd_atomic = attr->max_dest_rd_atomic,
                                  .has_grh = attr->ah_attr.is_global,
                                  .lid = qp->lid,
                                  .peer_lid = attr->ah_attr.dlid,
                                  .gid = qp->local,
                                  .peer_gid = qp->peer};
}

/* librdmacm moves the active end to RTR and RTS inside the call that reads the peer's reply. */
static const struct rules_stack *where_set(const struct end *end)
{
    return getting_cm_event && end->terms ? end->terms : rules_stack_here();
}

static void describe(struct watch_qp *qp)
{
    struct end *end = end_of(qp);
    struct findings_end note = {.kind = FINDINGS_END_RECEIVES, .receives = path_of(qp)};

    if (!end->id || memcmp(&note.receives, &end->path, sizeof(end->path)) != 0) {
        end->id = end->id ?: ++ends.last_id;
        end->connected = where_set(end);
        end->path = note.receives;
        if (!rules_note_end(qp, RULE_PATH_MISMATCH, end->connected, &note, sizeof(end->path)))
            end->id = 0;
    }
    if (end->sends || !(qp->attr_mask & IBV_QP_SQ_PSN))
        return;
    end->sends = true;
    note.kind = FINDINGS_END_SENDS;
    note.sends = (struct findings_sending){qp->attr.sq_psn & PSN_MASK, qp->attr.max_rd_atomic};
    rules_note_end(qp, RULE_PATH_MISMATCH, where_set(end), &note, sizeof(note.sends));
}

static void close_end(struct watch_qp *qp)
{
    struct end *end = end_of(qp);

    rules_note_end(qp, RULE_PATH_MISMATCH, NULL,
                   &(struct findings_end){.kind = FINDINGS_END_CLOSED}, 0);
    unlist(qp);
    end->id = 0;
    end->peer = NULL;
    end->connected = NULL;
    end->sends = false;
}

static bool is_connected_type(enum ibv_qp_type type)
{
    return type == IBV_QPT_RC || type == IBV_QPT_UC || type == IBV_QPT_XRC_SEND ||
           type == IBV_QPT_XRC_RECV;
}

static void before(const struct watch_call *call)
{
    const struct watch_cm_id *id = (const struct watch_cm_id *)call->object;

    if (call->verb == WATCH_rdma_get_cm_event)
        getting_cm_event = true;
    if ((call->verb != WATCH_rdma_connect && call->verb != WATCH_rdma_accept) || !id || !id->qp)
        return;
    struct end *end = end_of(id->qp);

    end->terms = rules_stack_here();
    /* An iWARP QP may have had its addresses since it was created. */
    if (id->qp->object.context->device->is_iwarp)
        end->connected = end->terms;
}

static void after(const struct watch_call *call)
{
    if (call->verb == WATCH_rdma_get_cm_event)
        getting_cm_event = false;
}

static void changed(struct watch_object *object)
{
    struct watch_qp *qp = (struct watch_qp *)object;

    if (object->kind != WATCH_QP || !is_connected_type(qp->type))
        return;
    bool iwarp = object->context->device->is_iwarp;

    if (iwarp ? !qp->local_port || !qp->peer_port : !(qp->attr_mask & IBV_QP_AV)) {
        close_end(qp);
        return;
    }
    if (iwarp)
        end_of(qp)->connected = end_of(qp)->connected ?: where_set(end_of(qp));
    else
        describe(qp);
    find_local_peer(qp);
}

static void destroyed(struct watch_object *object)
{
    if (object->kind == WATCH_QP && !object->inherited)
        close_end((struct watch_qp *)object);
}

static bool uses_rkey(unsigned opcode)
{
    return opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM ||
           opcode == IBV_WR_RDMA_READ || opcode == IBV_WR_ATOMIC_CMP_AND_SWP ||
           opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == WATCH_WR_ATOMIC_WRITE ||
           opcode == WATCH_WR_FLUSH;
}

/* Only a peer in this process can ask, so the others do not pay for the stack. */
static void posting(struct watch_queue *queue, struct watch_request *request)
{
    if (queue->kind != WATCH_SEND_QUEUE || !uses_rkey(request->opcode))
        return;
    struct end *end = end_of(queue->qp);
    unsigned slot = 0;

    if (!end->peer)
        return;
    while (slot < RECENT_RKEYS && end->rkeys[slot].rkey != request->rkey)
        slot++;
    if (slot == RECENT_RKEYS)
        slot = end->newest_rkey++ % RECENT_RKEYS;
    end->rkeys[slot].posted = rules_stack_here();
    end->rkeys[slot].rkey = request->rkey;
}

static void after_fork(bool in_child)
{
    if (in_child)
        ends.unpaired = (struct util_table){0};
}

WATCH_OBSERVER(peers) = {
    .order = -1,
    .room = {[WATCH_QP] = sizeof(struct end)},
    .before = before,
    .after = after,
    .changed = changed,
    .destroyed = destroyed,
    .posting = posting,
    .after_fork = after_fork,
};
