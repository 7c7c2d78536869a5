#include "monitor/sources/program.h"

#include <fcntl.h>
#include <string.h>

#include "common/util/endpoint.h"
#include "monitor/model/work.h"

struct visit {
    struct monitor_sweep *sweep;
    struct monitor_program *program;
    const struct record_view *view;
    struct counters_header header;
    bool ended;
    struct monitor_account *device;
    struct monitor_process *process; /* NULL unless details are wanted */
    unsigned seen_qps, unseen_qps;
    struct in6_addr last_address; /* thousands of QPs tend to share a peer */
    struct monitor_account *last_peer;
};

void monitor_program_init(struct monitor_program *program, const struct record_view *view)
{
    struct counters_header header;
    char cgroup[COUNTERS_CGROUP_SIZE];

    *program = (struct monitor_program){*view, .workload = monitor_workload_read(view->pid)};
    if (counters_view_header(view, &header))
        program->origin = header.origin;
    /* It may have ended already, or be hidden from us. */
    if (!monitor_workload_known(&program->workload)) {
        counters_view_cgroup(view, cgroup);
        program->workload = monitor_workload_parse(cgroup);
    }
}

static void credit(const struct visit *visit, struct monitor_account *account,
                   const struct counters_set *amount)
{
    monitor_account_credit(account, visit->header.origin, amount, visit->ended);
}

static void credit_peer(struct visit *visit, const struct in6_addr *address,
                        const struct counters_set *amount)
{
    if (!visit->last_peer || !util_address_equal(address, &visit->last_address)) {
        visit->last_address = *address;
        visit->last_peer = monitor_account_get(
            visit->sweep->accounts, MONITOR_BY_PEER, visit->device,
            IN6_IS_ADDR_UNSPECIFIED(address) ? MONITOR_OTHER : monitor_peer_name(address).text);
    }
    credit(visit, visit->last_peer, amount);
}

/* On an adapter it is the row that the kernel's QPs and CM ids of that process have. */
static struct monitor_process *process_row(const struct visit *visit)
{
    const struct monitor_reading *reading = visit->sweep->reading;
    const struct counters_header *header = &visit->header;
    uint64_t key = monitor_process_key(reading->host, header->device, visit->view->pid, "");

    if (!visit->view->pid)
        key = monitor_key_number(monitor_key_number(key + visit->view->uid, header->pid_namespace),
                                 header->pid);
    if (header->origin != COUNTERS_FROM_LAYER)
        key = monitor_key_number(key, MONITOR_VERBENA);
    struct monitor_process *process =
        monitor_row_get(&reading->snapshot->processes, key, reading->host, sizeof(*process));
    struct monitor_owner *owner = &process->owner;

    if (!*owner->device)
        monitor_owner_read(owner, header->device, visit->view->pid);
    if (!*owner->command)
        MONITOR_SET(owner->command, header->command);
    if (!monitor_workload_known(&owner->workload))
        owner->workload = visit->program->workload;
    process->uid = visit->view->uid;
    process->traced |= header->origin != COUNTERS_FROM_DEVICE;
    return process;
}

/* The kernel's row of this QP, if it can be this program's: a record may claim any number. */
static struct monitor_qp *kernel_qp(const struct visit *visit, const struct counters_qp *slot)
{
    const struct monitor_reading *reading = visit->sweep->reading;
    const char *device = visit->header.device;
    struct monitor_qp *qp = monitor_row_find(
        &reading->snapshot->qps, monitor_qp_key(reading->host, device, slot->port, slot->number));

    if (!qp)
        return NULL;
    /* It names no process if the thread that made the QP has ended, and the parent after a fork. */
    struct monitor_process *maker =
        monitor_row_find(&reading->snapshot->processes,
                         monitor_process_key(reading->host, device, qp->owner.pid, ""));
    if (!maker || (qp->owner.pid ? maker->uid != visit->view->uid : *qp->owner.command != '\0'))
        return NULL;
    maker->qps--;
    return qp;
}

static void describe_qp(struct monitor_qp *qp, const struct counters_qp *slot)
{
    static const char *const links[] = {"", "udp", "ring", "tcp"};

    /* What the kernel has said stands: it also knows of an error that the program has not seen. */
    qp->number = slot->number;
    qp->port = qp->port ? qp->port : slot->port;
    qp->peer_qp = qp->peer_qp ? qp->peer_qp : slot->peer_qp;
    if (!*qp->type)
        MONITOR_SET(qp->type, monitor_qp_type_name(slot->type));
    if (!*qp->state)
        MONITOR_SET(qp->state, monitor_qp_state_name(slot->state));
    MONITOR_SET(qp->link, slot->link < UTIL_COUNT(links) ? links[slot->link] : "");
    if (!IN6_IS_ADDR_UNSPECIFIED(&slot->peer))
        MONITOR_SET(qp->peer, monitor_peer_name(&slot->peer).text);
}

/* Its key is the slot's, since a QP number comes back with other counts. */
static struct monitor_qp *qp_row(const struct visit *visit, uint32_t index,
                                 const struct counters_qp *slot)
{
    struct monitor_rows *rows = &visit->sweep->reading->snapshot->qps;
    uint64_t key = monitor_key_number(visit->view->id, (uint64_t)index << 32 | slot->serial);
    uint64_t own_key = monitor_key_number(visit->process->row.key, slot->number);

    if (visit->header.origin == COUNTERS_FROM_LAYER_ON_DEVICE)
        return util_table_get(&visit->sweep->device_qps, own_key);
    struct monitor_qp *qp =
        visit->header.origin == COUNTERS_FROM_LAYER ? kernel_qp(visit, slot) : NULL;

    if (qp)
        monitor_row_rekey(rows, &qp->row, key);
    else
        qp = monitor_row_get(rows, key, visit->process->row.host, sizeof(*qp));
    if (visit->header.origin == COUNTERS_FROM_DEVICE) {
        qp->port = 1;
        util_put(&visit->sweep->device_qps, own_key, qp);
    }
    visit->process->qps++;
    qp->owner = visit->process->owner;
    describe_qp(qp, slot);
    return qp;
}

static void add_qp(const struct visit *visit, uint32_t index, const struct counters_qp *slot)
{
    struct monitor_qp *qp = qp_row(visit, index, slot);

    if (!qp)
        return;
    qp->traced |= visit->header.origin != COUNTERS_FROM_DEVICE;
    qp->unseen = slot->unseen;
    if (!slot->unseen)
        monitor_row_take(&qp->row, visit->header.origin, &slot->count);
}

static void add_endpoint(const struct visit *visit, uint32_t index)
{
    static const char *const states[] = {"IDLE",       "BOUND",       "LISTEN",        "RESOLVED",
                                         "CONNECTING", "ESTABLISHED", "DISCONNECTING", "CLOSED"};
    struct counters_endpoint slot;

    if (!counters_view_endpoint(visit->view, index, &slot))
        return;
    struct monitor_endpoint *endpoint = monitor_row_get(
        &visit->sweep->reading->snapshot->endpoints, monitor_key_number(visit->view->id, index),
        visit->process->row.host, sizeof(*endpoint));
    endpoint->owner = visit->process->owner;
    endpoint->qp = slot.qp;
    monitor_endpoint_name(endpoint->local, &slot.local, slot.local_port);
    monitor_endpoint_name(endpoint->peer, &slot.peer, slot.peer_port);
    MONITOR_SET(endpoint->protocol, monitor_port_space_name(slot.port_space));
    MONITOR_SET(endpoint->state, slot.state < UTIL_COUNT(states) ? states[slot.state] : "");
}

static bool is_zero(const struct counters_set *counts)
{
    return !memcmp(counts->values, (uint64_t[COUNTERS_PLACES]){0}, sizeof(counts->values));
}

static void read_slots(struct visit *visit)
{
    for (uint32_t i = 0; i < visit->header.peers_used; i++) {
        struct counters_peer peer;

        if (counters_view_peer(visit->view, i, &peer) && !is_zero(&peer.count))
            credit_peer(visit, &peer.address, &peer.count);
    }
    for (uint32_t i = 0; i < visit->header.qps_used; i++) {
        struct counters_qp qp;

        if (!counters_view_qp(visit->view, i, &qp))
            continue;
        *(qp.unseen ? &visit->unseen_qps : &visit->seen_qps) += 1;
        if (!IN6_IS_ADDR_UNSPECIFIED(&qp.peer) && !(qp.unseen && is_zero(&qp.count)))
            credit_peer(visit, &qp.peer, &qp.count);
        if (visit->process)
            add_qp(visit, i, &qp);
    }
    for (uint32_t i = 0; visit->process && i < visit->header.endpoints_used; i++)
        add_endpoint(visit, i);
}

static void credit_total(const struct visit *visit)
{
    const struct monitor_program *program = visit->program;
    struct monitor_accounts *accounts = visit->sweep->accounts;

    credit(visit, visit->device, &program->total);
    credit(visit,
           monitor_account_get(accounts, MONITOR_BY_COMMAND, visit->device, visit->header.command),
           &program->total);
    if (monitor_workload_known(&program->workload))
        credit(visit, monitor_job_account_get(accounts, visit->device, &program->workload),
               &program->total);
    if (visit->process)
        monitor_row_take(&visit->process->row, visit->header.origin, &program->total);
}

static void describe_device(const struct visit *visit)
{
    struct monitor_account *device = visit->device;

    device->address = visit->header.address;
    device->mtu = visit->header.mtu;
    if (visit->ended)
        return;
    device->processes++;
    device->qps += visit->seen_qps;
    device->down |= visit->header.down != 0;
}

bool monitor_program_read(struct monitor_program *program, struct monitor_sweep *sweep, bool ended)
{
    struct visit visit = {
        .sweep = sweep, .program = program, .view = &program->view, .ended = ended};
    struct counters_set total;

    if (!counters_view_header(visit.view, &visit.header))
        return false;
    if (!monitor_device_wanted(sweep->options, visit.header.device))
        return true;
    if (!counters_view_total(visit.view, &total))
        return false;
    for (int i = 0; i < COUNTERS_PLACES; i++)
        program->total.values[i] = UTIL_MAX(program->total.values[i], total.values[i]);
    visit.device =
        monitor_account_get(sweep->accounts, MONITOR_BY_DEVICE, NULL, visit.header.device);
    if (!ended && sweep->reading->details)
        visit.process = process_row(&visit);
    read_slots(&visit);
    /* A program of which nothing can be seen is not an idle one. */
    if (!visit.unseen_qps || !is_zero(&program->total))
        credit_total(&visit);
    if (visit.header.origin == COUNTERS_FROM_DEVICE)
        describe_device(&visit);
    else if (visit.header.origin == COUNTERS_FROM_LAYER && !ended)
        sweep->reading->snapshot->unseen_qps += visit.unseen_qps;
    return true;
}
