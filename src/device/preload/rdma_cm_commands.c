#include "device/preload/rdma_cm_commands.h"

#include <errno.h>
#include <infiniband/ib.h>
#include <infiniband/sa.h>
#include <rdma/rdma_user_cm.h>

#include "common/util/log.h"
#include "device/verbs/objects.h"
#include "device/verbs/verbs.h"

enum {
    NO_DEVICE_INDEX = -1, /* librdmacm then goes by the GUID */
    SELECTOR_EXACTLY = 2,
};

/* Newer than some of the kernel headers that we build with. */
enum {
    COMMAND_RESOLVE_IB_SERVICE = 23,
    COMMAND_WRITE_CM_EVENT = 24,
};

struct written_event {
    uint32_t id, reserved, event;
    int32_t status;
    uint64_t argument;
};

union request {
    struct written_event written;
    struct rdma_ucm_create_id create;
    struct rdma_ucm_destroy_id destroy;
    struct rdma_ucm_bind_ip bind;
    struct rdma_ucm_resolve_ip resolve;
    struct rdma_ucm_bind bind_any;
    struct rdma_ucm_resolve_addr resolve_any;
    struct rdma_ucm_query query;
    struct rdma_ucm_connect connect;
    struct rdma_ucm_listen listen;
    struct rdma_ucm_accept accept;
    struct rdma_ucm_reject reject;
    struct rdma_ucm_init_qp_attr qp;
    struct rdma_ucm_notify notify;
    struct rdma_ucm_join_ip_mcast join_ip;
    struct rdma_ucm_join_mcast join;
    struct rdma_ucm_set_option option;
    struct rdma_ucm_migrate_id migrate;
};

union response {
    struct rdma_ucm_create_id_resp created;
    struct rdma_ucm_destroy_id_resp destroyed;
    struct rdma_ucm_query_route_resp route;
    struct rdma_ucm_query_addr_resp addresses;
    struct {
        uint32_t count, reserved;
        struct ibv_path_data first;
    } paths;
    struct ib_uverbs_qp_attr qp;
    struct rdma_ucm_event_resp event;
    struct rdma_ucm_migrate_resp migrated;
};

/* Both unions start zeroed, so the fields that an older library leaves out are 0. */
struct call {
    struct cm_channel *channel;
    struct cm_id *id;
    union request in;
    union response out;
};

/* Conversions */

static struct cm_parameters parameters_from(const struct rdma_ucm_conn_param *wire,
                                            const struct rdma_ucm_ece *ece)
{
    struct cm_parameters parameters = {
        .qp_number = wire->qp_num & 0xffffff,
        .responder_resources = wire->responder_resources,
        .initiator_depth = wire->initiator_depth,
        .retry_count = wire->retry_count,
        .rnr_retry_count = wire->rnr_retry_count,
        .flow_control = wire->flow_control,
        .srq = wire->srq,
        .ece = {.vendor_id = ece->vendor_id & 0xffffff, .options = ece->attr_mod},
        .private_length = wire->private_data_len,
    };

    memcpy(parameters.private_data, wire->private_data, wire->private_data_len);
    return parameters;
}

static void put_connection(struct rdma_ucm_conn_param *wire, const struct cm_parameters *parameters)
{
    wire->qp_num = parameters->qp_number;
    wire->responder_resources = parameters->responder_resources;
    wire->initiator_depth = parameters->initiator_depth;
    wire->retry_count = parameters->retry_count;
    wire->rnr_retry_count = parameters->rnr_retry_count;
    wire->flow_control = parameters->flow_control;
    wire->srq = parameters->srq;
    wire->private_data_len = parameters->private_length;
    memcpy(wire->private_data, parameters->private_data, parameters->private_length);
}

static void put_vector(struct ib_uverbs_ah_attr *wire, const struct ibv_ah_attr *vector)
{
    memcpy(wire->grh.dgid, vector->grh.dgid.raw, sizeof(wire->grh.dgid));
    wire->grh.flow_label = vector->grh.flow_label;
    wire->grh.sgid_index = vector->grh.sgid_index;
    wire->grh.hop_limit = vector->grh.hop_limit;
    wire->grh.traffic_class = vector->grh.traffic_class;
    wire->is_global = vector->is_global;
    wire->port_num = vector->port_num;
}

static void put_datagram(struct rdma_ucm_ud_param *wire, const struct cm_event *event)
{
    wire->qp_num = event->parameters.qp_number;
    wire->qkey = event->parameters.qkey;
    put_vector(&wire->ah_attr, &event->destination);
    wire->private_data_len = event->parameters.private_length;
    memcpy(wire->private_data, event->parameters.private_data, wire->private_data_len);
}

static void put_endpoint(struct sockaddr_in6 *wire, sa_family_t family,
                         const struct cm_endpoint *endpoint)
{
    struct sockaddr_in ipv4 = {
        .sin_family = AF_INET,
        .sin_port = htons(endpoint->port),
        .sin_addr.s_addr = endpoint->address.s6_addr32[3],
    };

    if (family == AF_INET)
        memcpy(wire, &ipv4, sizeof(ipv4));
    else if (family == AF_INET6)
        *wire =
            (struct sockaddr_in6){AF_INET6, ipv4.sin_port, 0, endpoint->address, endpoint->scope};
}

static void put_path(struct ib_user_path_rec *wire, const struct cm_path_record *path)
{
    memcpy(wire->sgid, &path->route.source, sizeof(wire->sgid));
    memcpy(wire->dgid, &path->route.destination, sizeof(wire->dgid));
    wire->pkey = htons(VERBS_PKEY);
    wire->flow_label = htonl(path->route.flow_label);
    wire->hop_limit = path->route.hop_limit;
    wire->traffic_class = path->route.traffic_class;
    wire->reversible = wire->numb_path = 1;
    wire->mtu = path->mtu;
    wire->packet_life_time = path->ack_timeout ? path->ack_timeout - 1 : 0;
    wire->mtu_selector = wire->packet_life_time_selector = SELECTOR_EXACTLY;
}

/* Commands */

static int create_id(struct call *call)
{
    const struct rdma_ucm_create_id *in = &call->in.create;
    int error = cm_create(call->channel, in->uid, in->ps, in->qp_type, &call->id);

    if (!error)
        call->out.created.id = call->id->handle;
    return error;
}

static int destroy_id(struct call *call)
{
    call->out.destroyed.events_reported = call->id->events_read;
    if (call->id->events_read)
        call->channel->shown->destroyed_address = call->id->cookie;
    cm_destroy(call->id);
    return 0;
}

static int bind_ip(struct call *call)
{
    return cm_bind(call->id, (const struct sockaddr *)&call->in.bind.addr);
}

static int resolve_ip(struct call *call)
{
    const struct rdma_ucm_resolve_ip *in = &call->in.resolve;

    return cm_resolve_address(call->id, (const struct sockaddr *)&in->src_addr,
                              (const struct sockaddr *)&in->dst_addr, in->timeout_ms);
}

static int resolve_route(struct call *call)
{
    return cm_resolve_route(call->id);
}

static int query_route(struct call *call)
{
    struct rdma_ucm_query_route_resp *out = &call->out.route;
    const struct cm_id *id = call->id;

    put_endpoint(&out->src_addr, id->family, &id->local);
    if (!IN6_IS_ADDR_UNSPECIFIED(&id->peer.address))
        put_endpoint(&out->dst_addr, id->family, &id->peer);
    out->ibdev_index = (uint32_t)NO_DEVICE_INDEX;
    if (!cm_has_device(id))
        return 0;
    struct cm_path_record path = cm_path_to(id, &id->peer.address);
    out->node_guid = verbs_device_guid(id->device);
    out->port_num = VERBS_PORT;
    out->num_paths = cm_has_path(id);
    put_path(&out->ib_route[0], &path);
    return 0;
}

static int connect_id(struct call *call)
{
    struct cm_parameters parameters =
        parameters_from(&call->in.connect.conn_param, &call->in.connect.ece);

    if (!call->in.connect.conn_param.valid)
        return cm_refuse(call->id, EINVAL, "rdma_connect: the parameters are missing");
    return cm_connect(call->id, &parameters);
}

static int listen_id(struct call *call)
{
    return cm_listen(call->id, call->in.listen.backlog);
}

/* Without parameters it is the active side's last step. */
static int accept_id(struct call *call)
{
    const struct rdma_ucm_accept *in = &call->in.accept;
    struct cm_parameters parameters = parameters_from(&in->conn_param, &in->ece);

    return in->conn_param.valid ? cm_accept(call->id, in->uid, &parameters) : cm_confirm(call->id);
}

static int reject_id(struct call *call)
{
    const struct rdma_ucm_reject *in = &call->in.reject;
    struct cm_parameters parameters = {.private_length = in->private_data_len};

    memcpy(parameters.private_data, in->private_data, in->private_data_len);
    return cm_reject(call->id, &parameters, in->reason);
}

static int disconnect_id(struct call *call)
{
    return cm_disconnect(call->id);
}

static int init_qp_attr(struct call *call)
{
    struct ibv_qp_attr attr = {.qp_state = call->in.qp.qp_state};
    int mask = 0, error = cm_qp_attributes(call->id, &attr, &mask);

    call->out.qp = (struct ib_uverbs_qp_attr){
        .qp_attr_mask = mask,
        .qp_state = attr.qp_state,
        .path_mtu = attr.path_mtu,
        .qkey = attr.qkey,
        .rq_psn = attr.rq_psn,
        .sq_psn = attr.sq_psn,
        .dest_qp_num = attr.dest_qp_num,
        .qp_access_flags = attr.qp_access_flags,
        .max_rd_atomic = attr.max_rd_atomic,
        .max_dest_rd_atomic = attr.max_dest_rd_atomic,
        .min_rnr_timer = attr.min_rnr_timer,
        .port_num = attr.port_num,
        .timeout = attr.timeout,
        .retry_cnt = attr.retry_cnt,
        .rnr_retry = attr.rnr_retry,
    };
    put_vector(&call->out.qp.ah_attr, &attr.ah_attr);
    return error;
}

static int get_event(struct call *call)
{
    struct rdma_ucm_event_resp *out = &call->out.event;
    struct cm_event event;

    if (!cm_channel_read(call->channel, &event))
        return -EAGAIN;
    out->uid = event.cookie;
    out->id = event.handle;
    out->event = event.type;
    out->status = event.status;
    out->ece = (struct rdma_ucm_ece){event.parameters.ece.vendor_id, event.parameters.ece.options};
    if (event.type == CM_EVENT_USER || event.type == CM_EVENT_INTERNAL)
        memcpy(&out->param, &event.argument, sizeof(event.argument));
    else if (event.datagram)
        put_datagram(&out->param.ud, &event);
    else
        put_connection(&out->param.conn, &event.parameters);
    return 0;
}

static int write_event(struct call *call)
{
    const struct written_event *in = &call->in.written;

    return cm_write_event(call->id, in->event, in->status, in->argument);
}

static int resolve_ib_service(struct call *call UTIL_UNUSED)
{
    return util_refuse(
        EOPNOTSUPP,
        "rdma_resolve_addrinfo: RAI_SA needs an InfiniBand subnet administrator; use RAI_DNS");
}

static int set_option(struct call *call)
{
    const struct rdma_ucm_set_option *in = &call->in.option;
    const void *pointer = (const void *)(uintptr_t)in->optval;
    bool byte = in->optname == RDMA_OPTION_ID_TOS || in->optname == RDMA_OPTION_ID_ACK_TIMEOUT;
    size_t size = byte ? sizeof(uint8_t) : sizeof(int);
    int value;

    if (in->level != RDMA_OPTION_ID || in->optname > RDMA_OPTION_ID_ACK_TIMEOUT)
        return cm_refuse(call->id, ENOSYS, "rdma_set_option: there is no option %u at level %u",
                         in->optname, in->level);
    if (!pointer)
        return cm_refuse(call->id, EFAULT, "rdma_set_option: the value is NULL");
    if (in->optlen != size)
        return cm_refuse(call->id, EINVAL, "rdma_set_option: option %u has a size of %zu, not %u",
                         in->optname, size, in->optlen);
    if (byte)
        value = *(const uint8_t *)pointer;
    else
        memcpy(&value, pointer, sizeof(value));
    return cm_set_option(call->id, in->optname, value);
}

static int notify(struct call *call)
{
    return cm_notify(call->id, call->in.notify.event);
}

static int join_ip(struct call *call)
{
    const struct rdma_ucm_join_ip_mcast *in = &call->in.join_ip;

    return cm_join(call->id, (const struct sockaddr *)&in->addr, in->uid, &call->out.created.id);
}

static int join(struct call *call)
{
    const struct rdma_ucm_join_mcast *in = &call->in.join;

    if (in->join_flags >= RDMA_MC_JOIN_FLAG_RESERVED)
        return cm_refuse(call->id, EINVAL, "rdma_join_multicast_ex: %u is not a kind of membership",
                         in->join_flags);
    return cm_join(call->id, (const struct sockaddr *)&in->addr, in->uid, &call->out.created.id);
}

static int leave(struct call *call)
{
    return cm_leave_group(call->channel, call->in.destroy.id, &call->out.destroyed.events_reported);
}

/* It is written to the new channel, and names the old one. */
static int migrate_id(struct call *call)
{
    struct cm_id *id = cm_find(call->channel->cm, call->in.migrate.id);

    if (!id || !id->channel || id->channel != preload_rdma_cm_channel((int)call->in.migrate.fd))
        return util_refuse(id ? EINVAL : ENOENT, "rdma_migrate_id: the old channel has no such id");
    call->out.migrated.events_reported = id->events_read;
    cm_migrate(id, call->channel);
    return 0;
}

/*
 * librdmacm tries an AF_IB address as it starts; a silent refusal keeps it to the IP commands.
 * Until it has that answer, its other threads use the following ones, with IP addresses.
 */

static int bind_any_family(struct call *call)
{
    const struct sockaddr *address = (const struct sockaddr *)&call->in.bind_any.addr;

    return address->sa_family == AF_IB ? -EAFNOSUPPORT : cm_bind(call->id, address);
}

static int resolve_any_family(struct call *call)
{
    const struct rdma_ucm_resolve_addr *in = &call->in.resolve_any;

    return cm_resolve_address(call->id, (const struct sockaddr *)&in->src_addr,
                              (const struct sockaddr *)&in->dst_addr, in->timeout_ms);
}

static void put_gid(void *wire, const uint8_t gid[16])
{
    struct sockaddr_ib address = {.sib_family = AF_IB, .sib_pkey = htons(VERBS_PKEY)};

    memcpy(&address.sib_addr, gid, sizeof(address.sib_addr));
    memcpy(wire, &address, sizeof(address));
}

static void pack_path(struct ibv_path_data *wire, const struct ib_user_path_rec *path)
{
    wire->flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL;
    wire->path = (struct ibv_path_record){
        .flowlabel_hoplimit = htonl(ntohl(path->flow_label) << 8 | path->hop_limit),
        .tclass = path->traffic_class,
        .reversible_numpath = IBV_PATH_RECORD_REVERSIBLE | 1,
        .pkey = path->pkey,
        .mtu = (uint8_t)(SELECTOR_EXACTLY << 6 | path->mtu),
        .packetlifetime = (uint8_t)(SELECTOR_EXACTLY << 6 | path->packet_life_time),
    };
    memcpy(&wire->path.sgid, path->sgid, sizeof(path->sgid));
    memcpy(&wire->path.dgid, path->dgid, sizeof(path->dgid));
}

/* A part of what query_route tells, in another form. */
static int query_part(struct call *call)
{
    struct rdma_ucm_query_addr_resp *out = &call->out.addresses;
    uint32_t part = call->in.query.option;

    if (part > RDMA_USER_CM_QUERY_GID)
        return cm_refuse(call->id, ENOSYS, "rdma_cm: query %u is not supported", part);
    query_route(call);
    const struct rdma_ucm_query_route_resp route = call->out.route;

    memset(&call->out, 0, sizeof(call->out));
    if (part == RDMA_USER_CM_QUERY_PATH) {
        call->out.paths.count = route.num_paths;
        pack_path(&call->out.paths.first, &route.ib_route[0]);
        return 0;
    }
    out->node_guid = route.node_guid;
    out->ibdev_index = route.ibdev_index;
    out->port_num = route.port_num;
    out->pkey = htons(VERBS_PKEY);
    if (part == RDMA_USER_CM_QUERY_GID) {
        out->src_size = out->dst_size = sizeof(struct sockaddr_ib);
        put_gid(&out->src_addr, route.ib_route[0].sgid);
        put_gid(&out->dst_addr, route.ib_route[0].dgid);
    } else {
        out->src_size = out->dst_size = sizeof(route.src_addr);
        memcpy(&out->src_addr, &route.src_addr, sizeof(route.src_addr));
        memcpy(&out->dst_addr, &route.dst_addr, sizeof(route.dst_addr));
    }
    return 0;
}

/* Dispatch */

enum {
    ABSENT = -1
};

struct command {
    int (*run)(struct call *call);
    int id_at, response_at; /* offsets in the request, or ABSENT */
    size_t least_response, response_size;
};

#define ID(request) offsetof(struct rdma_ucm_##request, id)
#define NO_RESPONSE ABSENT, 0, 0
#define RESPONSE_FROM(request, member, least) \
    offsetof(struct rdma_ucm_##request, response), least, sizeof(((union response *)0)->member)
#define RESPONSE(request, member) \
    RESPONSE_FROM(request, member, sizeof(((union response *)0)->member))

static const struct command commands[] = {
    [RDMA_USER_CM_CMD_CREATE_ID] = {create_id, ABSENT, RESPONSE(create_id, created)},
    [RDMA_USER_CM_CMD_DESTROY_ID] = {destroy_id, ID(destroy_id), RESPONSE(destroy_id, destroyed)},
    [RDMA_USER_CM_CMD_BIND_IP] = {bind_ip, ID(bind_ip), NO_RESPONSE},
    [RDMA_USER_CM_CMD_RESOLVE_IP] = {resolve_ip, ID(resolve_ip), NO_RESPONSE},
    [RDMA_USER_CM_CMD_RESOLVE_ROUTE] = {resolve_route, ID(resolve_route), NO_RESPONSE},
    [RDMA_USER_CM_CMD_QUERY_ROUTE] = {query_route, ID(query),
                                      RESPONSE_FROM(
                                          query, route,
                                          offsetof(struct rdma_ucm_query_route_resp, ibdev_index))},
    [RDMA_USER_CM_CMD_CONNECT] = {connect_id, ID(connect), NO_RESPONSE},
    [RDMA_USER_CM_CMD_LISTEN] = {listen_id, ID(listen), NO_RESPONSE},
    [RDMA_USER_CM_CMD_ACCEPT] = {accept_id, ID(accept), NO_RESPONSE},
    [RDMA_USER_CM_CMD_REJECT] = {reject_id, ID(reject), NO_RESPONSE},
    [RDMA_USER_CM_CMD_DISCONNECT] = {disconnect_id, ID(disconnect), NO_RESPONSE},
    [RDMA_USER_CM_CMD_INIT_QP_ATTR] = {init_qp_attr, ID(init_qp_attr), RESPONSE(init_qp_attr, qp)},
    [RDMA_USER_CM_CMD_GET_EVENT] = {get_event, ABSENT,
                                    RESPONSE_FROM(get_event, event,
                                                  offsetof(struct rdma_ucm_event_resp, reserved))},
    [RDMA_USER_CM_CMD_SET_OPTION] = {set_option, ID(set_option), NO_RESPONSE},
    [RDMA_USER_CM_CMD_NOTIFY] = {notify, ID(notify), NO_RESPONSE},
    [RDMA_USER_CM_CMD_JOIN_IP_MCAST] = {join_ip, ID(join_ip_mcast),
                                        RESPONSE(join_ip_mcast, created)},
    [RDMA_USER_CM_CMD_LEAVE_MCAST] = {leave, ABSENT, RESPONSE(destroy_id, destroyed)},
    [RDMA_USER_CM_CMD_MIGRATE_ID] = {migrate_id, ABSENT, RESPONSE(migrate_id, migrated)},
    [RDMA_USER_CM_CMD_QUERY] = {query_part, ID(query),
                                RESPONSE_FROM(
                                    query, addresses,
                                    offsetof(struct rdma_ucm_query_addr_resp, ibdev_index))},
    [RDMA_USER_CM_CMD_BIND] = {bind_any_family, ID(bind), NO_RESPONSE},
    [RDMA_USER_CM_CMD_RESOLVE_ADDR] = {resolve_any_family, ID(resolve_addr), NO_RESPONSE},
    [RDMA_USER_CM_CMD_JOIN_MCAST] = {join, ID(join_mcast), RESPONSE(join_mcast, created)},
    [COMMAND_RESOLVE_IB_SERVICE] = {resolve_ib_service, ABSENT, NO_RESPONSE},
    [COMMAND_WRITE_CM_EVENT] = {write_event, offsetof(struct written_event, id), NO_RESPONSE},
};

static int find_id(struct call *call, int offset)
{
    uint32_t handle;

    memcpy(&handle, (const char *)&call->in + offset, sizeof(handle));
    call->id = cm_find(call->channel->cm, handle);
    if (call->id && call->id->channel == call->channel)
        return 0;
    return util_refuse(call->id ? EINVAL : ENOENT, "CM id %u: its channel has no such id", handle);
}

/* The call that the program has made; or -1, as for what librdmacm does of its own accord. */
static int call_of(const struct call *call, uint32_t command)
{
    switch (command) {
    case RDMA_USER_CM_CMD_CREATE_ID: /* with the first, it finds out whether AF_IB works */
        return call->channel->cm->last_id || call->in.create.ps != CM_SPACE_IB
                   ? FAULT_rdma_create_id
                   : -1;
    case RDMA_USER_CM_CMD_BIND_IP:
        return FAULT_rdma_bind_addr;
    case RDMA_USER_CM_CMD_BIND:
        return call->in.bind_any.addr.ss_family == AF_IB ? -1 : FAULT_rdma_bind_addr;
    case RDMA_USER_CM_CMD_RESOLVE_IP:
    case RDMA_USER_CM_CMD_RESOLVE_ADDR:
        return FAULT_rdma_resolve_addr;
    case RDMA_USER_CM_CMD_RESOLVE_ROUTE:
        return FAULT_rdma_resolve_route;
    case RDMA_USER_CM_CMD_LISTEN:
        return FAULT_rdma_listen;
    case RDMA_USER_CM_CMD_CONNECT:
        return FAULT_rdma_connect;
    case RDMA_USER_CM_CMD_ACCEPT:
        return call->in.accept.conn_param.valid ? FAULT_rdma_accept : -1;
    case RDMA_USER_CM_CMD_REJECT:
        return FAULT_rdma_reject;
    case RDMA_USER_CM_CMD_DISCONNECT:
        return FAULT_rdma_disconnect;
    case RDMA_USER_CM_CMD_GET_EVENT: /* how often the channel is found empty depends on timing */
        return util_list_empty(&call->channel->events) ? -1 : FAULT_rdma_get_cm_event;
    case RDMA_USER_CM_CMD_SET_OPTION:
        return FAULT_rdma_set_option;
    case RDMA_USER_CM_CMD_NOTIFY:
        return FAULT_rdma_notify;
    case RDMA_USER_CM_CMD_JOIN_IP_MCAST:
    case RDMA_USER_CM_CMD_JOIN_MCAST:
        return FAULT_rdma_join_multicast;
    case RDMA_USER_CM_CMD_MIGRATE_ID:
        return FAULT_rdma_migrate_id;
    default:
        return -1;
    }
}

static int check_faults(const struct call *call, uint32_t command)
{
    int verb = call_of(call, command);

    if (call->id && cm_is_removed(call->id) && command != RDMA_USER_CM_CMD_DESTROY_ID)
        return cm_refuse(call->id, ENXIO, "its device has been removed; it can only be destroyed");
    if (verb < 0)
        return 0;
    bool of_device = call->id && fault_verb_info(verb)->scope != FAULT_OF_PROCESS;

    return fault_count_call(&(of_device ? call->id->device : verbs_devices)->faults, verb, 0);
}

static int dispatch(struct call *call, const struct command *command, size_t room)
{
    uint64_t response = 0;

    if (command->response_at != ABSENT) {
        memcpy(&response, (const char *)&call->in + command->response_at, sizeof(response));
        if (!response || room < command->least_response)
            return util_refuse(response ? ENOSPC : EFAULT, "rdma_cm: no room for the response");
    }
    int error = command->id_at == ABSENT ? 0 : find_id(call, command->id_at);
    if (!error)
        error = check_faults(call, (uint32_t)(command - commands)) ?: command->run(call);
    if (!error && response)
        memcpy((void *)(uintptr_t)response, &call->out, UTIL_MIN(room, command->response_size));
    /* To the caller that would mean a wait for an event. */
    return error == -EAGAIN && command->run != get_event ? -ENOMEM : error;
}

int preload_rdma_cm_command(struct cm_channel *channel, const void *buffer, size_t size)
{
    struct rdma_ucm_cmd_hdr header = {0};
    struct call call;

    memcpy(&header, buffer, UTIL_MIN(size, sizeof(header)));
    if (size < sizeof(header) + header.in)
        return util_refuse(EINVAL, "rdma_cm: a command of %zu bytes is cut short", size);
    if (header.cmd >= UTIL_COUNT(commands) || !commands[header.cmd].run)
        return util_refuse(ENOSYS, "rdma_cm: command %u is not supported", header.cmd);
    memset(&call, 0, sizeof(call));
    call.channel = channel;
    memcpy(&call.in, (const char *)buffer + sizeof(header), UTIL_MIN(header.in, sizeof(call.in)));
    return dispatch(&call, &commands[header.cmd], header.out);
}
