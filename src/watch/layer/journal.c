#include "watch/layer/journal.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/util/endpoint.h"
#include "common/util/sys.h"

struct journal watch_journal;

/* What `journal` of a QP points to. */
struct place {
    struct journal_qp qp;
    bool connected; /* to the following */
    struct in6_addr peer;
    uint32_t peer_qp;
    uint16_t lid;
};

static struct journal_qp_info describe(const struct watch_qp *qp)
{
    const struct watch_device *device = qp->object.context->device;
    struct journal_qp_info info = {
        .number = qp->number,
        .type = (uint8_t)qp->type,
        .iwarp = device->is_iwarp,
        .has_srq = qp->srq != NULL,
        .signals_all = qp->signals_all,
        .local = qp->local,
        .peer = qp->peer,
        .local_port = qp->local_port,
        .peer_port = qp->peer_port,
        .attributes = qp->attr,
    };

    snprintf(info.device, sizeof(info.device), "%s", device->name);
    info.attributes.qp_state = qp->state;
    return info;
}

void watch_journal_add(struct watch_object *object)
{
    if (object->kind != WATCH_QP || !watch_journal.memory)
        return;
    struct journal_qp_info info = describe((struct watch_qp *)object);
    struct place *place = aligned_alloc(64, util_align(sizeof(*place), 64));

    if (!place) {
        watch_count_lost(&watch.lost_objects, 1);
        return;
    }
    *place = (struct place){0};
    journal_qp_open(&watch_journal, &place->qp, &info);
    object->journal = place;
}

/* A QP that is reset keeps its entry as it was, until it is connected to another peer. */
void watch_journal_update(struct watch_object *object)
{
    struct watch_qp *qp = (struct watch_qp *)object;
    struct place *place = object->journal;

    if (!place)
        return;
    struct journal_qp_info info = describe(qp);
    uint16_t lid = qp->attr.ah_attr.dlid;
    bool connected = !IN6_IS_ADDR_UNSPECIFIED(&qp->peer) || lid;

    if (place->connected && !connected)
        return;
    if (place->connected && (!util_address_equal(&place->peer, &qp->peer) ||
                             place->peer_qp != qp->peer_qp || place->lid != lid)) {
        watch_lock(&qp->send.lock);
        watch_lock(&qp->receive.lock);
        journal_qp_close(&place->qp);
        journal_qp_open(&watch_journal, &place->qp, &info);
        watch_unlock(&qp->receive.lock);
        watch_unlock(&qp->send.lock);
    } else {
        journal_qp_describe(&place->qp, &info);
    }
    place->connected = connected;
    place->peer = qp->peer;
    place->peer_qp = qp->peer_qp;
    place->lid = lid;
}

void watch_journal_remove(struct watch_object *object)
{
    struct place *place = object->journal;

    object->journal = NULL;
    if (place && !object->inherited)
        journal_qp_close(&place->qp);
    free(place);
}

void watch_journal_event(const struct watch_qp *qp, enum ibv_event_type event)
{
    if (qp->object.journal && !qp->object.inherited)
        journal_qp_event(qp->object.journal, event);
}

static UTIL_OUT_OF_LINE void record(const struct watch_call *call)
{
    char text[512];

    watch_describe(call, text, sizeof(text));
    journal_call(&watch_journal, call->began, text);
}

void watch_journal_call(const struct watch_call *call)
{
    uint64_t time = call->ended - call->began;

    if (call->verb == WATCH_ibv_reg_mr || call->verb == WATCH_ibv_rereg_mr) {
        journal_add(&watch_journal,
                    call->error ? JOURNAL_FAILED_REGISTRATIONS : JOURNAL_REGISTRATIONS, 1);
        /* A region of the whole address space pins nothing, and has no size to speak of. */
        if (!call->error && call->reg_mr->length != SIZE_MAX)
            journal_add(&watch_journal, JOURNAL_REGISTERED_BYTES, call->reg_mr->length);
        journal_add(&watch_journal, JOURNAL_REGISTERING_TIME, time);
    } else if (call->verb == WATCH_ibv_dereg_mr) {
        journal_add(&watch_journal, JOURNAL_DEREGISTRATIONS, !call->error);
        journal_add(&watch_journal, JOURNAL_DEREGISTERING_TIME, time);
    }
    if (journal_wants(&watch_journal, JOURNAL_WANT_CALLS))
        record(call);
}
