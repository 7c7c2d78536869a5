/* What a QP can listen to besides its own number: multicast groups, and a sniffer flow. */
#include "common/util/endpoint.h"
#include "common/util/names.h"
#include "device/verbs/internal.h"

struct attachment {
    struct ibv_flow flow; /* the handle, if this is a flow */
    struct util_list node;
    struct verbs_qp *qp; /* NULL once a flow has lost its QP */
    struct in6_addr group;
};

static struct attachment *find_group(struct verbs_qp *qp, const struct in6_addr *group)
{
    util_list_for_each (attachment, &qp->groups, struct attachment, node)
        if (util_address_equal(&attachment->group, group))
            return attachment;
    return NULL;
}

/* With no group, attaches the sniffer. */
static int attach(struct verbs_qp *qp, const struct in6_addr *group, struct ibv_flow **flow)
{
    struct attachment *attachment = calloc(1, sizeof(*attachment));

    if (!attachment)
        return -ENOMEM;
    verbs_lanes_pin(qp); /* a group has one socket, which the root reads */
    int error = group ? qp->transport->attach(qp, group) : qp->transport->sniff(qp, true);
    if (error) {
        free(attachment);
        return error;
    }
    attachment->qp = qp;
    util_list_append(&qp->groups, &attachment->node);
    if (group) {
        attachment->group = *group;
    } else {
        attachment->flow.context = qp->ibv.context;
        *flow = &attachment->flow;
    }
    return 0;
}

static void detach(struct attachment *attachment, bool silently)
{
    struct verbs_qp *qp = attachment->qp;

    util_list_remove(&attachment->node);
    attachment->qp = NULL;
    if (attachment->flow.context) {
        if (!silently)
            qp->transport->sniff(qp, false);
        return;
    }
    if (!silently)
        qp->transport->detach(qp, &attachment->group);
    free(attachment);
}

void verbs_detach_all(struct verbs_qp *qp, bool forked)
{
    util_list_for_each (attachment, &qp->groups, struct attachment, node)
        detach(attachment, forked);
}

static int check_group_size(const struct verbs_device *device, const struct in6_addr *group)
{
    uint64_t most = verbs_limit(device, PROFILE_MAX_MCAST_QP_ATTACH), members = 0;

    if (device->qps.count <= most)
        return 0;
    util_table_for_each (slot, &device->qps)
        members += find_group(slot->value, group) != NULL;
    if (members < most)
        return 0;
    return util_refuse(ENOMEM, "ibv_attach_mcast: %s allows %" PRIu64 " QPs in the group %s",
                       verbs_limit_owner(device, PROFILE_MAX_MCAST_QP_ATTACH).text, most,
                       util_address_text(group).text);
}

int verbs_attach_mcast(struct ibv_qp *handle, const union ibv_gid *gid)
{
    ENGINE_HOLD(verbs_engine(handle->context));
    struct verbs_qp *qp = verbs_qp(handle);
    struct in6_addr group;

    if (verbs_check_feature(qp->device, "ibv_attach_mcast", PROFILE_MULTICAST))
        return -EOPNOTSUPP;
    if (qp->ibv.qp_type != IBV_QPT_UD || !qp->transport->attach)
        return util_refuse(
            EINVAL, "QP 0x%06x: ibv_attach_mcast: only a UD QP can join a group, and this is %s",
            qp->ibv.qp_num, util_qp_type_name(qp->ibv.qp_type));
    if (!verbs_group_of(gid, &group))
        return util_refuse(EINVAL, "QP 0x%06x: ibv_attach_mcast: %s is not a multicast address",
                           qp->ibv.qp_num, util_address_text(&group).text);
    if (find_group(qp, &group))
        return 0;
    return check_group_size(qp->device, &group) ?: attach(qp, &group, NULL);
}

int verbs_detach_mcast(struct ibv_qp *handle, const union ibv_gid *gid)
{
    ENGINE_HOLD(verbs_engine(handle->context));
    struct verbs_qp *qp = verbs_qp(handle);
    struct in6_addr group;
    struct attachment *attachment = verbs_group_of(gid, &group) ? find_group(qp, &group) : NULL;

    if (!attachment)
        return util_refuse(EINVAL, "QP 0x%06x: ibv_detach_mcast: the QP is not attached to %s",
                           qp->ibv.qp_num, util_address_text(&group).text);
    detach(attachment, false);
    return 0;
}

int verbs_create_flow(struct ibv_qp *handle, const struct ibv_flow_attr *attr,
                      struct ibv_flow **flow)
{
    ENGINE_HOLD(verbs_engine(handle->context));
    struct verbs_qp *qp = verbs_qp(handle);
    if (!qp->transport->sniff || attr->type != IBV_FLOW_ATTR_SNIFFER || attr->num_of_specs)
        return util_refuse(EOPNOTSUPP,
                           "QP 0x%06x: ibv_create_flow: the only flow is "
                           "IBV_FLOW_ATTR_SNIFFER, with no specifications, on a raw-packet QP",
                           qp->ibv.qp_num);
    if (!util_list_empty(&qp->groups))
        return util_refuse(EEXIST, "QP 0x%06x: ibv_create_flow: it has a sniffer flow already",
                           qp->ibv.qp_num);
    return verbs_check_port("ibv_create_flow", attr->port) ? -EINVAL : attach(qp, NULL, flow);
}

int verbs_destroy_flow(struct ibv_flow *flow)
{
    struct attachment *attachment = UTIL_CONTAINER(flow, struct attachment, flow);

    engine_enter(verbs_engine(flow->context));
    if (attachment->qp)
        detach(attachment, false);
    engine_leave(verbs_engine(flow->context));
    free(attachment);
    return 0;
}
