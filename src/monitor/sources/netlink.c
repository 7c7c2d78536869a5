/* What the kernel's RDMA netlink knows of adapters. It only ever asks. */
#include <libmnl/libmnl.h>
#include <rdma/rdma_netlink.h>
#include <string.h>
#include <sys/stat.h>

#include "common/util/endpoint.h"
#include "common/util/proc.h"
#include "monitor/sources/sources.h"

#define MAX_DEVICES 1024
#define BUFFER_SIZE 32768

struct device {
    uint32_t index;
    char name[MONITOR_NAME];
};

struct session {
    const struct monitor_reading *reading;
    struct mnl_socket *socket;
    uint32_t sequence;
    struct device devices[MAX_DEVICES];
    size_t device_count;
    const struct device *device; /* the one being asked about */
    struct util_table processes; /* pids, by thread */
};

struct attributes {
    const struct nlattr *of[RDMA_NLDEV_ATTR_MAX];
};

static int keep_attribute(const struct nlattr *attribute, void *data)
{
    struct attributes *attributes = data;

    if (mnl_attr_get_type(attribute) < RDMA_NLDEV_ATTR_MAX)
        attributes->of[mnl_attr_get_type(attribute)] = attribute;
    return MNL_CB_OK;
}

static uint32_t number(const struct attributes *attributes, int type, uint32_t absent)
{
    const struct nlattr *attribute = attributes->of[type];

    if (attribute && mnl_attr_get_payload_len(attribute) == sizeof(uint8_t))
        return mnl_attr_get_u8(attribute);
    if (attribute && mnl_attr_get_payload_len(attribute) == sizeof(uint32_t))
        return mnl_attr_get_u32(attribute);
    return absent;
}

static const char *text(const struct attributes *attributes, int type)
{
    const struct nlattr *attribute = attributes->of[type];

    return attribute && !mnl_attr_validate(attribute, MNL_TYPE_NUL_STRING)
               ? mnl_attr_get_str(attribute)
               : "";
}

static void dump(struct session *session, int command, mnl_cb_t take)
{
    _Alignas(struct nlmsghdr) char buffer[BUFFER_SIZE];
    struct nlmsghdr *request = mnl_nlmsg_put_header(buffer);

    request->nlmsg_type = RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, command);
    request->nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP;
    request->nlmsg_seq = ++session->sequence;
    if (session->device)
        mnl_attr_put_u32(request, RDMA_NLDEV_ATTR_DEV_INDEX, session->device->index);
    if (mnl_socket_sendto(session->socket, request, request->nlmsg_len) < 0)
        return;
    for (ssize_t size; (size = mnl_socket_recvfrom(session->socket, buffer, sizeof(buffer))) > 0;)
        if (mnl_cb_run(buffer, size, session->sequence, 0, take, session) != MNL_CB_OK)
            return;
}

static bool has_device(const struct monitor_snapshot *snapshot, const char *name)
{
    monitor_each (struct monitor_port, port, &snapshot->ports)
        if (!strcmp(port->device, name))
            return true;
    return false;
}

static int take_device(const struct nlmsghdr *message, void *data)
{
    struct session *session = data;
    struct attributes attributes = {0};

    mnl_attr_parse(message, 0, keep_attribute, &attributes);
    const char *name = text(&attributes, RDMA_NLDEV_ATTR_DEV_NAME);
    if (session->device_count < MAX_DEVICES && has_device(session->reading->snapshot, name)) {
        struct device *device = &session->devices[session->device_count++];
        device->index = number(&attributes, RDMA_NLDEV_ATTR_DEV_INDEX, 0);
        MONITOR_SET(device->name, name);
    }
    return MNL_CB_OK;
}

static int take_port(const struct nlmsghdr *message, void *data)
{
    const struct session *session = data;
    struct attributes attributes = {0};

    mnl_attr_parse(message, 0, keep_attribute, &attributes);
    struct monitor_port *port =
        monitor_port_get(session->reading->snapshot, session->reading->host, session->device->name,
                         number(&attributes, RDMA_NLDEV_ATTR_PORT_INDEX, 1));
    if (attributes.of[RDMA_NLDEV_ATTR_NDEV_NAME])
        MONITOR_SET(port->interface, text(&attributes, RDMA_NLDEV_ATTR_NDEV_NAME));
    return MNL_CB_OK;
}

static uint64_t device_key(const struct session *session)
{
    return monitor_key_text(session->reading->host->row.key, session->device->name);
}

/* The kernel names the thread that made the object. */
static int owning_pid(struct session *session, const struct attributes *attributes)
{
    int thread = (int)number(attributes, RDMA_NLDEV_ATTR_RES_PID, 0);
    uintptr_t pid = (uintptr_t)util_table_get(&session->processes, thread);

    if (thread && !pid) {
        pid = util_process_of_thread(thread) ?: thread;
        util_put(&session->processes, thread, (void *)pid);
    }
    return (int)pid;
}

static struct monitor_process *owning_process(struct session *session,
                                              const struct attributes *attributes)
{
    const struct monitor_reading *reading = session->reading;
    const char *module = text(attributes, RDMA_NLDEV_ATTR_RES_KERN_NAME);
    int pid = owning_pid(session, attributes);
    uint64_t key = monitor_process_key(reading->host, session->device->name, pid, module);
    struct monitor_process *process =
        monitor_row_get(&reading->snapshot->processes, key, reading->host, sizeof(*process));
    struct monitor_owner *owner = &process->owner;
    struct stat file;
    char path[32];

    if (*owner->device)
        return process;
    monitor_owner_read(owner, session->device->name, pid);
    snprintf(path, sizeof(path), "/proc/%d", pid);
    process->uid = stat(path, &file) ? -1 : (int64_t)file.st_uid;
    if (*module)
        snprintf(owner->command, sizeof(owner->command), "[%s]", module);
    return process;
}

static uint64_t qp_key(const struct session *session, uint32_t port, uint32_t qp)
{
    return monitor_qp_key(session->reading->host, session->device->name, port, qp);
}

static void take_qp(struct session *session, const struct attributes *attributes)
{
    uint32_t port = number(attributes, RDMA_NLDEV_ATTR_PORT_INDEX, 0);
    uint32_t qpn = number(attributes, RDMA_NLDEV_ATTR_RES_LQPN, 0);
    struct monitor_process *process = owning_process(session, attributes);
    struct monitor_qp *qp =
        monitor_row_get(&session->reading->snapshot->qps, qp_key(session, port, qpn),
                        session->reading->host, sizeof(*qp));

    process->qps++;
    qp->owner = process->owner;
    qp->port = port;
    qp->number = qpn;
    qp->peer_qp = number(attributes, RDMA_NLDEV_ATTR_RES_RQPN, 0);
    MONITOR_SET(qp->type, monitor_qp_type_name(number(attributes, RDMA_NLDEV_ATTR_RES_TYPE, -1)));
    MONITOR_SET(qp->state,
                monitor_qp_state_name(number(attributes, RDMA_NLDEV_ATTR_RES_STATE, -1)));
}

/* Gives the port, or 0 if the attribute is no IP address. */
static uint16_t socket_address(const struct nlattr *attribute, struct in6_addr *address)
{
    struct sockaddr_storage storage = {0};
    uint16_t port = 0;

    if (attribute)
        memcpy(&storage, mnl_attr_get_payload(attribute),
               UTIL_MIN(sizeof(storage), mnl_attr_get_payload_len(attribute)));
    if (storage.ss_family == AF_INET || storage.ss_family == AF_INET6)
        *address = util_address_of((struct sockaddr *)&storage, &port);
    return port;
}

static void take_cm_id(struct session *session, const struct attributes *attributes)
{
    /* The kernel's enum rdma_cm_state, in the words that Verbena's own endpoints use. */
    static const char *const states[] = {"IDLE",     "RESOLVING",   "RESOLVED",      "RESOLVING",
                                         "RESOLVED", "ESTABLISHED", "DISCONNECTING", "BOUND",
                                         "LISTEN",   "CLOSED",      "CLOSED"};
    struct monitor_snapshot *snapshot = session->reading->snapshot;
    uint64_t key = monitor_key_number(device_key(session), snapshot->endpoints.count);
    struct monitor_endpoint *endpoint =
        monitor_row_get(&snapshot->endpoints, key, session->reading->host, sizeof(*endpoint));
    uint32_t state = number(attributes, RDMA_NLDEV_ATTR_RES_STATE, -1);
    struct in6_addr local, peer;
    uint16_t local_port = socket_address(attributes->of[RDMA_NLDEV_ATTR_RES_SRC_ADDR], &local);
    uint16_t peer_port = socket_address(attributes->of[RDMA_NLDEV_ATTR_RES_DST_ADDR], &peer);

    endpoint->owner = owning_process(session, attributes)->owner;
    endpoint->qp = number(attributes, RDMA_NLDEV_ATTR_RES_LQPN, 0);
    monitor_endpoint_name(endpoint->local, &local, local_port);
    monitor_endpoint_name(endpoint->peer, &peer, peer_port);
    MONITOR_SET(endpoint->state, state < UTIL_COUNT(states) ? states[state] : "");
    MONITOR_SET(endpoint->protocol,
                monitor_port_space_name(number(attributes, RDMA_NLDEV_ATTR_RES_PS, 0)));

    /* The kernel gives a QP's peer only through its CM id. */
    struct monitor_qp *qp = monitor_row_find(
        &snapshot->qps,
        qp_key(session, number(attributes, RDMA_NLDEV_ATTR_PORT_INDEX, 0), endpoint->qp));
    if (qp && endpoint->qp && peer_port)
        MONITOR_SET(qp->peer, util_address_text(&peer).text);
}

static int take_resources(const struct nlmsghdr *message, void *data)
{
    struct attributes outer = {0};
    const struct nlattr *entry;

    mnl_attr_parse(message, 0, keep_attribute, &outer);
    const struct nlattr *qps = outer.of[RDMA_NLDEV_ATTR_RES_QP];
    const struct nlattr *table = qps ? qps : outer.of[RDMA_NLDEV_ATTR_RES_CM_ID];
    if (!table)
        return MNL_CB_OK;
    mnl_attr_for_each_nested (entry, table) {
        struct attributes attributes = {0};

        mnl_attr_parse_nested(entry, keep_attribute, &attributes);
        (qps ? take_qp : take_cm_id)(data, &attributes);
    }
    return MNL_CB_OK;
}

void monitor_netlink_read(const struct monitor_reading *reading)
{
    struct session session = {.reading = reading,
                              .socket = mnl_socket_open2(NETLINK_RDMA, SOCK_CLOEXEC)};

    if (!session.socket)
        return;
    dump(&session, RDMA_NLDEV_CMD_GET, take_device);
    for (size_t i = 0; i < session.device_count; i++) {
        session.device = &session.devices[i];
        dump(&session, RDMA_NLDEV_CMD_PORT_GET, take_port);
        if (reading->details) {
            dump(&session, RDMA_NLDEV_CMD_RES_QP_GET, take_resources);
            dump(&session, RDMA_NLDEV_CMD_RES_CM_ID_GET, take_resources);
        }
    }
    util_table_clear(&session.processes);
    mnl_socket_close(session.socket);
}
