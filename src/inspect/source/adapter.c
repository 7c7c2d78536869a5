/* An RDMA device: a sniffer flow on a raw-packet QP, in plain verbs. */
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <verbena/wire.h>

#include "common/util/clock.h"
#include "common/util/text.h"
#include "inspect/source/source.h"

enum {
    BUFFERS = 1024,
    BUFFER_SIZE = 10240, /* a jumbo frame; a frame that does not fit would fail the QP */
    BATCH = 64,
};

struct adapter {
    struct inspect_source source;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    struct ibv_flow *flow;
    uint8_t *buffers;
    uint8_t port;
    uint32_t snap;
    int64_t starved_at_start;
    struct ibv_wc completions[BATCH]; /* their buffers are posted again before the next poll */
    int polled, given;
    bool armed;
    bool own_device;
};

static int post(struct adapter *adapter, uint64_t buffer)
{
    struct ibv_sge piece = {.addr = (uintptr_t)(adapter->buffers + buffer * BUFFER_SIZE),
                            .length = BUFFER_SIZE,
                            .lkey = adapter->mr->lkey};
    struct ibv_recv_wr request = {.wr_id = buffer, .sg_list = &piece, .num_sge = 1}, *bad;

    return ibv_post_recv(adapter->qp, &request, &bad);
}

/* Returns the number of completions, with the CQ armed if there are none, or -1. */
static int poll_batch(struct adapter *adapter)
{
    struct ibv_cq *cq;
    void *context;

    for (int i = 0; i < adapter->polled; i++)
        if (post(adapter, adapter->completions[i].wr_id))
            return -1;
    adapter->given = 0;
    adapter->polled = ibv_poll_cq(adapter->cq, BATCH, adapter->completions);
    if (adapter->polled)
        return adapter->polled;
    if (adapter->armed && ibv_get_cq_event(adapter->channel, &cq, &context))
        return 0;
    if (adapter->armed)
        ibv_ack_cq_events(cq, 1);
    if (ibv_req_notify_cq(adapter->cq, 0))
        return -1;
    adapter->armed = true;
    return adapter->polled = ibv_poll_cq(adapter->cq, BATCH, adapter->completions);
}

static enum inspect_read read_record(struct inspect_source *source, struct inspect_record *record,
                                     struct inspect_problem *problem)
{
    struct adapter *adapter = (struct adapter *)source;
    int ready = adapter->given < adapter->polled ? 1 : poll_batch(adapter);

    if (!ready)
        return INSPECT_READ_WAIT;

    const struct ibv_wc *completion = &adapter->completions[adapter->given++];

    if (ready < 0 || completion->status != IBV_WC_SUCCESS) {
        inspect_fail(problem, "cannot go on capturing on %s: %s", source->name,
                     ready < 0 ? "its queues have failed" : ibv_wc_status_str(completion->status));
        return INSPECT_READ_FAILED;
    }
    record->time = util_clock(CLOCK_REALTIME);
    record->bytes = adapter->buffers + completion->wr_id * BUFFER_SIZE;
    record->length = completion->byte_len;
    record->captured = UTIL_MIN(completion->byte_len, adapter->snap);
    return INSPECT_READ_RECORD;
}

/* The packets for which the port had no receive buffer, where its driver counts them; else -1. */
static int64_t starved(const struct adapter *adapter)
{
    char path[IBV_SYSFS_PATH_MAX + 64], line[32];
    uint64_t value;

    snprintf(path, sizeof(path), "%s/ports/%u/hw_counters/out_of_buffer",
             adapter->context->device->ibdev_path, adapter->port);

    FILE *file = fopen(path, "re");
    bool known =
        file && fgets(line, sizeof(line), file) && util_text_number(line, INT64_MAX, &value);

    if (file)
        fclose(file);
    return known ? (int64_t)value : -1;
}

/* Verbena's device reports its drops as the QP's receive PSN, which adapters leave unused. */
static int64_t drops(struct inspect_source *source)
{
    struct adapter *adapter = (struct adapter *)source;
    struct ibv_qp_init_attr initial;
    struct ibv_qp_attr attributes = {0};

    if (adapter->own_device)
        return ibv_query_qp(adapter->qp, &attributes, IBV_QP_RQ_PSN, &initial)
                   ? -1
                   : (int64_t)attributes.rq_psn;

    int64_t now = starved(adapter);

    return adapter->starved_at_start >= 0 && now >= adapter->starved_at_start
               ? now - adapter->starved_at_start
               : -1;
}

static void close_adapter(struct inspect_source *source)
{
    struct adapter *adapter = (struct adapter *)source;

    if (adapter->flow)
        ibv_destroy_flow(adapter->flow);
    if (adapter->qp)
        ibv_destroy_qp(adapter->qp);
    if (adapter->mr)
        ibv_dereg_mr(adapter->mr);
    if (adapter->cq)
        ibv_destroy_cq(adapter->cq);
    if (adapter->channel)
        ibv_destroy_comp_channel(adapter->channel);
    if (adapter->pd)
        ibv_dealloc_pd(adapter->pd);
    if (adapter->context)
        ibv_close_device(adapter->context);
    free(adapter->buffers);
    free(adapter);
}

static bool refuse(const struct adapter *adapter, const char *step, int error,
                   struct inspect_problem *problem)
{
    const char *advice = "";

    if (error == EPERM || error == EACCES)
        advice = ". Sniffing an adapter takes root or CAP_NET_RAW";
    else if (error == ENOMEM)
        advice = ". The buffers take 10 MiB of locked memory: see `ulimit -l`";
    else if (error == EOPNOTSUPP || error == EINVAL || error == ENOSYS)
        advice = ". This device has no sniffer; the traffic of rxe, siw and Verbena's iWARP shows "
                 "on the network interface (-i eth0)";
    return inspect_fail(problem, "cannot capture on %s: %s: %s%s", adapter->source.name, step,
                        strerror(error), advice);
}

static bool open_device(struct adapter *adapter, struct inspect_problem *problem)
{
    const char *name = adapter->source.name;
    size_t length = strcspn(name, ":");
    struct ibv_device **devices = ibv_get_device_list(NULL), *found = NULL;
    uint64_t port = 1;

    for (size_t i = 0; devices && devices[i]; i++) {
        const char *candidate = ibv_get_device_name(devices[i]);

        if (strlen(candidate) == length && !strncmp(candidate, name, length))
            found = devices[i];
    }
    adapter->context = found ? ibv_open_device(found) : NULL;

    int error = errno;

    if (devices)
        ibv_free_device_list(devices);
    if (!found)
        return inspect_fail(
            problem,
            "there is no network interface or RDMA device named '%s': `ip link` and "
            "`ibv_devices` list them; Verbena's own is verbena0",
            name);
    if (!adapter->context)
        return refuse(adapter, "ibv_open_device", error, problem);

    struct ibv_port_attr attributes;

    if ((name[length] && !util_text_number(name + length + 1, UINT8_MAX, &port)) ||
        ibv_query_port(adapter->context, (uint8_t)port, &attributes))
        return inspect_fail(problem, "%.*s has no port '%s'", (int)length, name,
                            name[length] ? name + length + 1 : "1");
    adapter->port = (uint8_t)port;
    adapter->source.link = attributes.link_layer == IBV_LINK_LAYER_ETHERNET
                               ? VERBENA_LINK_ETHERNET
                               : VERBENA_LINK_INFINIBAND;
    return true;
}

static bool create_queues(struct adapter *adapter, struct inspect_problem *problem)
{
    if (!(adapter->pd = ibv_alloc_pd(adapter->context)))
        return refuse(adapter, "ibv_alloc_pd", errno, problem);
    if (!(adapter->channel = ibv_create_comp_channel(adapter->context)))
        return refuse(adapter, "ibv_create_comp_channel", errno, problem);
    adapter->source.fd = adapter->channel->fd;
    fcntl(adapter->source.fd, F_SETFL, fcntl(adapter->source.fd, F_GETFL) | O_NONBLOCK);
    if (!(adapter->cq = ibv_create_cq(adapter->context, BUFFERS, NULL, adapter->channel, 0)))
        return refuse(adapter, "ibv_create_cq", errno, problem);

    struct ibv_qp_init_attr initial = {.send_cq = adapter->cq,
                                       .recv_cq = adapter->cq,
                                       .cap = {.max_recv_wr = BUFFERS, .max_recv_sge = 1},
                                       .qp_type = IBV_QPT_RAW_PACKET};

    if (!(adapter->qp = ibv_create_qp(adapter->pd, &initial)))
        return refuse(adapter, "a raw-packet QP", errno, problem);
    adapter->buffers = util_allocate((size_t)BUFFERS * BUFFER_SIZE);
    adapter->mr = ibv_reg_mr(adapter->pd, adapter->buffers, (size_t)BUFFERS * BUFFER_SIZE,
                             IBV_ACCESS_LOCAL_WRITE);
    return adapter->mr || refuse(adapter, "ibv_reg_mr", errno, problem);
}

static bool start_sniffing(struct adapter *adapter, struct inspect_problem *problem)
{
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = adapter->port};
    struct ibv_qp_attr ready = {.qp_state = IBV_QPS_RTR};
    struct ibv_flow_attr flow = {
        .type = IBV_FLOW_ATTR_SNIFFER, .size = sizeof(flow), .port = adapter->port};
    int error = ibv_modify_qp(adapter->qp, &init, IBV_QP_STATE | IBV_QP_PORT);

    if (error || (error = ibv_modify_qp(adapter->qp, &ready, IBV_QP_STATE)))
        return refuse(adapter, "ibv_modify_qp", error, problem);
    for (uint64_t i = 0; i < BUFFERS; i++)
        if ((error = post(adapter, i)))
            return refuse(adapter, "ibv_post_recv", error, problem);
    adapter->starved_at_start = starved(adapter);
    adapter->flow = ibv_create_flow(adapter->qp, &flow);
    return adapter->flow || refuse(adapter, "a sniffer flow", errno, problem);
}

struct inspect_source *inspect_open_adapter(const char *name,
                                            const struct inspect_live_options *options,
                                            struct inspect_problem *problem)
{
    struct adapter *adapter = util_allocate(sizeof(*adapter));

    adapter->source = (struct inspect_source){
        .read = read_record,
        .close = close_adapter,
        .drops = drops,
        .live = true,
        .hint =
            options->own_device
                ? "This device shows the RoCE traffic of your own programs under `verbena run`, "
                  "in this network namespace. For iWARP, use `verbena run --capture FILE` or "
                  "the network interface."
                : "The sniffer sees one port of one adapter, and not what the adapter loops "
                  "back. `verbena stat` shows which device and port carry the traffic.",
    };
    snprintf(adapter->source.name, sizeof(adapter->source.name), "%s", name);
    adapter->snap = options->snap;
    adapter->own_device = options->own_device;
    if (open_device(adapter, problem) && create_queues(adapter, problem) &&
        start_sniffing(adapter, problem))
        return &adapter->source;
    close_adapter(&adapter->source);
    return NULL;
}
