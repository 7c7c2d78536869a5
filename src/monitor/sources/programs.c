/* Verbena's devices: the sum of the processes that use them, and of those that did. */
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/counters/reader.h"
#include "common/util/endpoint.h"
#include "monitor/sources/sources.h"

#define MAX_PROCESSES 8192
#define OTHER "other"

enum account_kind {
    DEVICE,
    PEER,
    COMMAND,
    ACCOUNT_KINDS
};

/* These bound the labels of the metrics. What does not fit is counted under OTHER. */
static const unsigned account_limits[ACCOUNT_KINDS] = {
    [DEVICE] = 32, [PEER] = 1024, [COMMAND] = 64};

struct account {
    enum account_kind kind;
    const struct account *device;
    char name[MONITOR_NAME];
    struct counters_set ended, living;
    struct counters_set shown; /* a QP that is being destroyed is briefly in no sum */
    /* For a device: */
    struct in6_addr address;
    unsigned mtu, processes, qps;
    bool down;
};

struct monitor_programs {
    const struct monitor_local_options *options;
    pthread_mutex_t lock;    /* never held while waiting for a process */
    struct util_table views; /* by id */
    struct util_table index; /* of accounts */
    struct account **accounts;
    size_t account_count;
    unsigned used[ACCOUNT_KINDS], turned_away;
    /* A process that we found may also wait at the seat, and must not be counted again. */
    uint64_t recently_ended[1024];
    size_t ended_count;
};

static struct account *account_get(struct monitor_programs *programs, enum account_kind kind,
                                   const struct account *device, const char *name)
{
    uint64_t base = monitor_key_number(kind, (uintptr_t)device);
    struct account *account = util_table_get(&programs->index, monitor_key_text(base, name));

    if (!account && programs->used[kind] >= account_limits[kind]) {
        name = OTHER;
        account = util_table_get(&programs->index, monitor_key_text(base, name));
    }
    if (account)
        return account;
    account = util_allocate(sizeof(*account));
    account->kind = kind;
    account->device = device;
    MONITOR_SET(account->name, name);
    util_put(&programs->index, monitor_key_text(base, name), account);
    programs->accounts =
        util_resize(programs->accounts, programs->account_count + 1, sizeof(account));
    programs->accounts[programs->account_count++] = account;
    programs->used[kind]++;
    return account;
}

static void credit(struct account *account, const struct counters_set *amount, bool ended)
{
    struct counters_set *sum = ended ? &account->ended : &account->living;

    for (int i = 0; i < MONITOR_OWN_COUNTERS; i++)
        sum->values[i] += amount->values[i];
}

/* One process while it is being read. */
struct visit {
    struct monitor_programs *programs;
    const struct record_view *view;
    struct counters_header header;
    struct counters_set total;
    struct account *device;
    bool ended;
    struct monitor_process *process; /* NULL unless details are wanted */
    struct monitor_snapshot *snapshot;
    struct in6_addr last_address; /* thousands of QPs tend to share a peer */
    struct account *last_peer;
};

static struct account *peer_account(struct visit *visit, const struct in6_addr *address)
{
    if (!visit->last_peer || !util_address_equal(address, &visit->last_address)) {
        struct util_endpoint_text name = util_address_text(address);

        visit->last_address = *address;
        visit->last_peer = account_get(visit->programs, PEER, visit->device,
                                       IN6_IS_ADDR_UNSPECIFIED(address) ? OTHER : name.text);
    }
    return visit->last_peer;
}

static void set_totals(struct monitor_row *row, const struct counters_set *counts)
{
    memcpy(row->total, counts->values, MONITOR_OWN_COUNTERS * sizeof(*row->total));
    row->starts_at_zero = true;
}

static void add_process(struct visit *visit, const struct monitor_reading *reading)
{
    struct monitor_process *process = monitor_row_get(
        &reading->snapshot->processes, visit->view->id, reading->host, sizeof(*process));
    struct monitor_owner *owner = &process->owner;
    char path[32];

    set_totals(&process->row, &visit->total);
    process->uid = visit->view->uid;
    owner->pid = visit->view->pid;
    MONITOR_SET(owner->device, visit->header.device);
    snprintf(path, sizeof(path), "/proc/%d/comm", owner->pid);
    if (!monitor_read_text(AT_FDCWD, path, owner->command, sizeof(owner->command)))
        MONITOR_SET(owner->command, visit->header.command);
    visit->process = process;
    visit->snapshot = reading->snapshot;
}

static void add_qp(const struct visit *visit, uint32_t index, const struct counters_qp *slot)
{
    static const char *const links[] = {"", "udp", "ring", "tcp"};
    uint64_t key = monitor_key_number(visit->view->id, (uint64_t)index << 32 | slot->serial);
    struct monitor_qp *qp =
        monitor_row_get(&visit->snapshot->qps, key, visit->process->row.host, sizeof(*qp));

    visit->process->qps++;
    set_totals(&qp->row, &slot->count);
    qp->owner = visit->process->owner;
    qp->port = 1;
    qp->number = slot->number;
    qp->peer_qp = slot->peer_qp;
    MONITOR_SET(qp->type, monitor_qp_type_name(slot->type));
    MONITOR_SET(qp->state, monitor_qp_state_name(slot->state));
    MONITOR_SET(qp->link, slot->link < UTIL_COUNT(links) ? links[slot->link] : "");
    if (!IN6_IS_ADDR_UNSPECIFIED(&slot->peer))
        MONITOR_SET(qp->peer, util_address_text(&slot->peer).text);
}

static void add_endpoint(const struct visit *visit, uint32_t index)
{
    static const char *const states[] = {"IDLE",       "BOUND",       "LISTEN",        "RESOLVED",
                                         "CONNECTING", "ESTABLISHED", "DISCONNECTING", "CLOSED"};
    struct counters_endpoint slot;

    if (!counters_view_endpoint(visit->view, index, &slot))
        return;
    struct monitor_endpoint *endpoint =
        monitor_row_get(&visit->snapshot->endpoints, monitor_key_number(visit->view->id, index),
                        visit->process->row.host, sizeof(*endpoint));
    endpoint->owner = visit->process->owner;
    endpoint->qp = slot.qp;
    monitor_endpoint_name(endpoint->local, &slot.local, slot.local_port);
    monitor_endpoint_name(endpoint->peer, &slot.peer, slot.peer_port);
    MONITOR_SET(endpoint->protocol, monitor_port_space_name(slot.port_space));
    MONITOR_SET(endpoint->state, slot.state < UTIL_COUNT(states) ? states[slot.state] : "");
}

static void read_slots(struct visit *visit)
{
    for (uint32_t i = 0; i < visit->header.peers_used; i++) {
        struct counters_peer peer;

        counters_view_peer(visit->view, i, &peer);
        if (peer.count.tx_bytes || peer.count.rx_bytes)
            credit(peer_account(visit, &peer.address), &peer.count, visit->ended);
    }
    for (uint32_t i = 0; i < visit->header.qps_used; i++) {
        struct counters_qp qp;

        if (!counters_view_qp(visit->view, i, &qp))
            continue;
        visit->device->qps += !visit->ended;
        if (!IN6_IS_ADDR_UNSPECIFIED(&qp.peer))
            credit(peer_account(visit, &qp.peer), &qp.count, visit->ended);
        if (visit->process)
            add_qp(visit, i, &qp);
    }
    for (uint32_t i = 0; visit->process && i < visit->header.endpoints_used; i++)
        add_endpoint(visit, i);
}

/* Adds a process to the accounts: for this reading or, with none, for good. */
static void read_process(struct monitor_programs *programs, const struct record_view *view,
                         const struct monitor_reading *reading)
{
    struct visit visit = {.programs = programs, .view = view, .ended = !reading};
    const struct counters_header *header = &visit.header;

    counters_view_total(view, &visit.total);
    if (!counters_view_header(view, &visit.header) || header->origin ||
        !monitor_device_wanted(programs->options, header->device))
        return;
    visit.device = account_get(programs, DEVICE, NULL, header->device);
    visit.device->address = header->address;
    visit.device->mtu = header->mtu;
    credit(visit.device, &visit.total, visit.ended);
    credit(account_get(programs, COMMAND, visit.device, header->command), &visit.total,
           visit.ended);
    if (reading) {
        visit.device->processes++;
        visit.device->down |= header->down != 0;
        if (reading->details)
            add_process(&visit, reading);
    }
    read_slots(&visit);
}

static void forget(struct monitor_programs *programs, struct record_view *view)
{
    util_table_remove(&programs->views, view->id);
    record_view_close(view);
    free(view);
}

static int by_pid(const void *a, const void *b)
{
    return (*(struct record_view *const *)a)->pid - (*(struct record_view *const *)b)->pid;
}

/* Closes the accounts of ended processes, and reads the others if there is a reading. */
static void sweep(struct monitor_programs *programs, const struct monitor_reading *reading)
{
    struct record_view **views = util_resize(NULL, programs->views.count, sizeof(*views));
    size_t count = 0;

    util_table_for_each (slot, &programs->views)
        views[count++] = slot->value;
    qsort(views, count, sizeof(*views), by_pid);
    for (size_t i = 0; i < count; i++) {
        if (!record_view_alive(views[i])) {
            read_process(programs, views[i], NULL);
            programs
                ->recently_ended[programs->ended_count++ % UTIL_COUNT(programs->recently_ended)] =
                views[i]->id;
            forget(programs, views[i]);
        } else if (reading) {
            read_process(programs, views[i], reading);
        }
    }
    free(views);
}

static bool has_seen(const struct monitor_programs *programs, uint64_t id)
{
    if (util_table_get(&programs->views, id))
        return true;
    for (size_t i = 0; i < UTIL_COUNT(programs->recently_ended); i++)
        if (programs->recently_ended[i] == id)
            return true;
    return false;
}

static bool is_known(void *context, uint64_t id)
{
    struct monitor_programs *programs = context;

    pthread_mutex_lock(&programs->lock);
    bool known = has_seen(programs, id);
    pthread_mutex_unlock(&programs->lock);
    return known;
}

static void keep(void *context, const struct record_view *found)
{
    struct monitor_programs *programs = context;
    struct record_view *view = util_allocate(sizeof(*view));

    *view = *found;
    pthread_mutex_lock(&programs->lock);
    /* Each takes a descriptor, and adapters and clients need some too. */
    bool full = programs->views.count >= (size_t)UTIL_MIN(MAX_PROCESSES, sysconf(_SC_OPEN_MAX) / 2);
    programs->turned_away += full;
    if (full || has_seen(programs, view->id)) {
        record_view_close(view);
        free(view);
    } else {
        util_put(&programs->views, view->id, view);
    }
    pthread_mutex_unlock(&programs->lock);
}

static void miss(void *context, pid_t pid UTIL_UNUSED, enum record_problem problem)
{
    struct monitor_programs *programs = context;

    pthread_mutex_lock(&programs->lock);
    programs->turned_away += problem != RECORD_FORBIDDEN;
    pthread_mutex_unlock(&programs->lock);
}

static void show(const struct monitor_reading *reading, struct account *account)
{
    struct monitor_snapshot *snapshot = reading->snapshot;
    struct monitor_row *row;

    for (int i = 0; i < MONITOR_OWN_COUNTERS; i++)
        account->shown.values[i] = UTIL_MAX(account->shown.values[i],
                                            account->ended.values[i] + account->living.values[i]);
    if (account->kind == PEER) {
        row = &monitor_flow_get(&snapshot->flows, reading->host, account->device->name, "",
                                account->name, -1)
                   ->row;
    } else if (account->kind == COMMAND) {
        row = &monitor_group_get(&snapshot->commands, reading->host, account->device->name,
                                 account->name)
                   ->row;
    } else {
        struct monitor_port *port = monitor_port_get(snapshot, reading->host, account->name, 1);

        /* A run may borrow the name of an adapter, whose counters then keep the port. */
        if (port->driver_counter_count)
            return;
        port->source = MONITOR_VERBENA;
        port->fact[MONITOR_UP] = !account->down;
        port->fact[MONITOR_STATE] = account->down ? 1 : 4;
        port->fact[MONITOR_RDMA_MTU] = account->mtu ? (double)account->mtu : NAN;
        port->fact[MONITOR_PROCESS_COUNT] = account->processes;
        port->fact[MONITOR_QP_COUNT] = account->qps;
        MONITOR_SET(port->link_layer, "Ethernet");
        monitor_port_add_address(port, &account->address);
        row = &port->row;
    }
    set_totals(row, &account->shown);
}

void monitor_programs_read(struct monitor_programs *programs, const struct monitor_reading *reading)
{
    struct record_finder finder = {is_known, keep, miss, programs, 0};

    counters_find(&finder);
    pthread_mutex_lock(&programs->lock);
    reading->snapshot->unread_processes = programs->turned_away;
    programs->turned_away = 0;
    for (size_t i = 0; i < programs->account_count; i++) {
        struct account *account = programs->accounts[i];

        memset(&account->living, 0, sizeof(account->living));
        account->processes = account->qps = 0;
        account->down = false;
    }
    sweep(programs, reading);
    for (size_t i = 0; i < programs->account_count; i++)
        show(reading, programs->accounts[i]);
    pthread_mutex_unlock(&programs->lock);
}

void monitor_programs_admit(struct monitor_programs *programs, int seat)
{
    struct record_finder finder = {is_known, keep, miss, programs, 0};

    counters_seat_receive(seat, &finder);
    pthread_mutex_lock(&programs->lock);
    sweep(programs, NULL);
    pthread_mutex_unlock(&programs->lock);
}

struct monitor_programs *monitor_programs_new(const struct monitor_local_options *options)
{
    struct monitor_programs *programs = util_allocate(sizeof(*programs));

    programs->options = options;
    pthread_mutex_init(&programs->lock, NULL);
    return programs;
}

void monitor_programs_free(struct monitor_programs *programs)
{
    util_table_for_each (slot, &programs->views) {
        record_view_close(slot->value);
        free(slot->value);
    }
    for (size_t i = 0; i < programs->account_count; i++)
        free(programs->accounts[i]);
    free(programs->accounts);
    util_table_clear(&programs->views);
    util_table_clear(&programs->index);
    free(programs);
}
