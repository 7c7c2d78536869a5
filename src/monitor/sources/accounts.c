#include "monitor/sources/accounts.h"

#include <stdlib.h>
#include <string.h>

#include "common/counters/reader.h"
#include "common/util/clock.h"
#include "monitor/model/work.h"

#define JOB_MEMORY (900 * UTIL_SECOND) /* how long a job's totals outlive its last program */

static const unsigned limits[MONITOR_ACCOUNT_KINDS] = {[MONITOR_BY_DEVICE] = 32,
                                                       [MONITOR_BY_PEER] = 1024,
                                                       [MONITOR_BY_COMMAND] = 64,
                                                       [MONITOR_BY_JOB] = 256};

/* `detail` tells accounts of one name apart. */
static struct monitor_account *get(struct monitor_accounts *accounts,
                                   enum monitor_account_kind kind,
                                   const struct monitor_account *device, const char *name,
                                   uint64_t detail)
{
    uint64_t base = monitor_key_number(kind, (uintptr_t)device);
    uint64_t key = monitor_key_text(base + detail, name);
    struct monitor_account *account = util_table_get(&accounts->index, key);

    if (!account && accounts->used[kind] >= limits[kind]) {
        name = MONITOR_OTHER;
        key = monitor_key_text(base, name);
        account = util_table_get(&accounts->index, key);
    }
    if (account)
        return account;
    account = util_allocate(sizeof(*account));
    account->kind = kind;
    account->device = device;
    account->key = key;
    MONITOR_SET(account->name, name);
    util_put(&accounts->index, key, account);
    accounts->list = util_resize(accounts->list, accounts->count + 1, sizeof(account));
    accounts->list[accounts->count++] = account;
    accounts->used[kind]++;
    return account;
}

struct monitor_account *monitor_account_get(struct monitor_accounts *accounts,
                                            enum monitor_account_kind kind,
                                            const struct monitor_account *device, const char *name)
{
    return get(accounts, kind, device, name, 0);
}

struct monitor_account *monitor_job_account_get(struct monitor_accounts *accounts,
                                                const struct monitor_account *device,
                                                const struct monitor_workload *workload)
{
    struct monitor_account *account =
        get(accounts, MONITOR_BY_JOB, device, "",
            monitor_key_text(monitor_key_text(0, workload->job), workload->pod));

    account->workload =
        *account->name ? (struct monitor_workload){MONITOR_OTHER, MONITOR_OTHER} : *workload;
    account->credited_at = util_now();
    return account;
}

void monitor_account_credit(struct monitor_account *account, enum counters_origin origin,
                            const struct counters_set *amount, bool ended)
{
    struct monitor_balance *balance = &account->of[origin];

    balance->used = true;
    counters_add(ended ? &balance->ended : &balance->living, amount);
}

void monitor_accounts_begin(struct monitor_accounts *accounts)
{
    for (size_t i = 0; i < accounts->count; i++) {
        struct monitor_account *account = accounts->list[i];

        for (int origin = 0; origin < COUNTERS_ORIGINS; origin++)
            memset(&account->of[origin].living, 0, sizeof(struct counters_set));
        account->processes = account->qps = 0;
        account->down = false;
    }
}

static struct monitor_row *port_row(const struct monitor_reading *reading,
                                    const struct monitor_account *account)
{
    struct monitor_port *port =
        monitor_port_get(reading->snapshot, reading->host, account->name, 1);

    /* A run may borrow the name of an adapter, whose counters then keep the port. */
    if (port->driver_counter_count)
        return NULL;
    port->source = MONITOR_VERBENA;
    port->fact[MONITOR_UP] = !account->down;
    port->fact[MONITOR_STATE] = account->down ? 1 : 4;
    port->fact[MONITOR_RDMA_MTU] = account->mtu ? (double)account->mtu : NAN;
    port->fact[MONITOR_PROCESS_COUNT] = account->processes;
    port->fact[MONITOR_QP_COUNT] = account->qps;
    MONITOR_SET(port->link_layer, "Ethernet");
    monitor_port_add_address(port, &account->address);
    return &port->row;
}

/* NULL if it has none. What a layer counts never enters a port, which has counted it already. */
static struct monitor_row *row_of(const struct monitor_reading *reading,
                                  const struct monitor_account *account,
                                  enum counters_origin origin)
{
    struct monitor_snapshot *snapshot = reading->snapshot;
    struct monitor_host *host = reading->host;

    if (account->kind == MONITOR_BY_DEVICE)
        return origin == COUNTERS_FROM_DEVICE
                   ? port_row(reading, account)
                   : &monitor_group_get(&snapshot->traced, host, account->name, "")->row;
    const char *device = account->device->name;

    if (account->kind == MONITOR_BY_PEER)
        return &monitor_flow_get(&snapshot->flows, host, device, "", account->name, -1)->row;
    if (!reading->options->by_command)
        return NULL;
    if (account->kind == MONITOR_BY_COMMAND)
        return &monitor_group_get(&snapshot->commands, host, device, account->name)->row;
    return &monitor_job_get(&snapshot->job_totals, host, device, &account->workload)->row;
}

static void show(const struct monitor_reading *reading, struct monitor_account *account)
{
    for (int origin = 0; origin < COUNTERS_ORIGINS; origin++) {
        struct monitor_balance *balance = &account->of[origin];
        struct monitor_row *row = balance->used ? row_of(reading, account, origin) : NULL;

        if (!row)
            continue;
        for (int i = 0; i < COUNTERS_PLACES; i++)
            balance->shown.values[i] = UTIL_MAX(
                balance->shown.values[i], balance->ended.values[i] + balance->living.values[i]);
        monitor_row_take(row, origin, &balance->shown);
    }
}

void monitor_accounts_show(struct monitor_accounts *accounts, const struct monitor_reading *reading)
{
    uint64_t now = util_now();
    size_t kept = 0;

    for (size_t i = 0; i < accounts->count; i++) {
        struct monitor_account *account = accounts->list[i];

        show(reading, account);
        if (account->kind != MONITOR_BY_JOB || now - account->credited_at < JOB_MEMORY) {
            accounts->list[kept++] = account;
            continue;
        }
        accounts->used[account->kind]--;
        free(util_table_remove(&accounts->index, account->key));
    }
    accounts->count = kept;
}

void monitor_accounts_clear(struct monitor_accounts *accounts)
{
    while (accounts->count)
        free(accounts->list[--accounts->count]);
    free(accounts->list);
    util_table_clear(&accounts->index);
}
