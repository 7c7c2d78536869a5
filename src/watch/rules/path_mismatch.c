/*
 * path-mismatch: the part that one end can see. Most of the rule is the command's, which compares
 * the ends that peers.c describes: see report/connections.c.
 */
#include <stdio.h>

#include "watch/layer/observer.h"
#include "watch/rules/peers.h"

static void report_mtu(const struct watch_qp *qp, const char *text)
{
    rules_report(RULE_PATH_MISMATCH, RULE_ERROR, RULES_STACKS({"connected", rules_stack_here()}),
                 "QP 0x%06x: %s", qp->number, text);
}

void rules_path_mismatch_noticed(struct watch_qp *qp, const struct notice *notice)
{
    if (notice->kind == NOTICE_MTU_ABOVE_PORT)
        report_mtu(qp, notice->text);
    else
        rules_report_evidence(qp, RULE_PATH_MISMATCH, NULL, notice->text);
}

/* Verbena's device judges this itself: its one port stands for interfaces of several MTUs. */
static void after(const struct watch_call *call)
{
    const struct watch_qp *qp = (const struct watch_qp *)call->object;
    char text[96];

    if (call->verb != WATCH_ibv_modify_qp || !qp || !(call->modify_qp.mask & IBV_QP_PATH_MTU) ||
        qp->object.context->device->is_verbena || qp->object.context->device->is_iwarp)
        return;
    enum ibv_mtu mtu = call->modify_qp.attr->path_mtu;

    if (!qp->port_mtu || mtu <= qp->port_mtu || mtu > IBV_MTU_4096)
        return;
    snprintf(text, sizeof(text),
             "ibv_modify_qp: path_mtu is %u bytes, and the port's active_mtu is %u", 128U << mtu,
             128U << qp->port_mtu);
    report_mtu(qp, text);
}

WATCH_OBSERVER(path_mismatch) = {.after = after};
