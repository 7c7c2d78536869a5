#include "device/verbs/mixing.h"

#include "common/util/log.h"

int verbs_check_device(const char *verb, const struct ibv_context *context, const char *what,
                       const struct ibv_context *other)
{
    if (!other || other->device == context->device)
        return 0;
    return util_refuse(EINVAL, "%s: the %s belongs to %s, not to %s", verb, what,
                       other->device->name, context->device->name);
}

/* The CQs must have the PD's context, which is checked with the other attributes. */
int verbs_check_qp_device(const struct ibv_context *context, const struct ibv_qp_init_attr_ex *attr)
{
    const char *verb = "ibv_create_qp";

    if (attr->qp_type == IBV_QPT_XRC_RECV)
        return attr->comp_mask & IBV_QP_INIT_ATTR_XRCD && attr->xrcd
                   ? verbs_check_device(verb, context, "XRC domain", attr->xrcd->context)
                   : 0;
    bool has_pd = attr->comp_mask & IBV_QP_INIT_ATTR_PD && attr->pd;
    bool has_srq = attr->qp_type != IBV_QPT_XRC_SEND && attr->srq;

    return verbs_check_device(verb, context, "PD", has_pd ? attr->pd->context : NULL)
               ?: verbs_check_device(verb, context, "SRQ", has_srq ? attr->srq->context : NULL);
}
