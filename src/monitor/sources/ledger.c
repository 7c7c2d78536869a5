/*
 * Each driver counter is followed by itself, and the common counters grow by its steps. So a sum
 * stays right when one of its parts wraps or is reset, or a bond gains or loses a leg.
 */
#include <stdlib.h>
#include <string.h>

#include "monitor/sources/sources.h"

#define WRAP (UINT64_C(1) << 32)
#define SMALL_STEP (WRAP / 64)

struct part {
    uint64_t key, last;
};

struct account {
    struct part *parts;
    size_t part_count;
    uint64_t slots[MONITOR_SLOTS];
    uint64_t last[MONITOR_COUNTERS]; /* the port's totals */
    uint64_t errors;
    bool was_up;
};

/* The parts come in the same order each time, so `hint` is right as a rule. */
static struct part *part_get(struct account *account, const char *name, size_t *hint)
{
    uint64_t key = monitor_key_text(0, name);
    size_t count = account->part_count;

    for (size_t i = 0; i < count; i++) {
        size_t at = (*hint + i) % count;

        if (account->parts[at].key == key) {
            *hint = at + 1;
            return &account->parts[at];
        }
    }
    account->parts = util_resize(account->parts, ++account->part_count, sizeof(struct part));
    account->parts[count] = (struct part){key, MONITOR_UNKNOWN};
    return &account->parts[count];
}

/*
 * The longest step that is taken for a 32-bit counter's wrap, and not for a reset: events do not
 * outnumber packets, and a reset of the adapter shows in its traffic too.
 */
static uint64_t longest_wrap(const struct account *account, const struct monitor_row *row)
{
    uint64_t packets = 0;

    for (int i = MONITOR_tx_bytes; i <= MONITOR_rx_packets; i++) {
        if (row->total[i] == MONITOR_UNKNOWN || account->last[i] == MONITOR_UNKNOWN)
            continue;
        if (row->total[i] < account->last[i])
            return 0;
        packets += i >= MONITOR_tx_packets ? row->total[i] - account->last[i] : 0;
    }
    return UTIL_MIN(UTIL_MAX(packets, SMALL_STEP), WRAP / 2);
}

static void follow_parts(struct account *account, struct monitor_port *port)
{
    uint64_t values[MONITOR_DRIVER_COUNTERS], steps[MONITOR_DRIVER_COUNTERS];
    uint64_t restarts[MONITOR_DRIVER_COUNTERS], longest = longest_wrap(account, &port->row);
    uint64_t now[MONITOR_SLOTS], grown[MONITOR_SLOTS], restarted[MONITOR_SLOTS];
    size_t hint = 0;

    for (size_t i = 0; i < port->driver_counter_count; i++) {
        const struct monitor_driver_counter *counter = &port->driver_counters[i];
        uint64_t value = values[i] = counter->value;

        steps[i] = restarts[i] = MONITOR_UNKNOWN;
        if (!counter->mapped || value == MONITOR_UNKNOWN)
            continue;
        struct part *part = part_get(account, counter->name, &hint);
        if (value >= part->last)
            steps[i] = value - part->last;
        else if (part->last < WRAP && value + WRAP - part->last <= longest)
            steps[i] = value + WRAP - part->last;
        else if (part->last != MONITOR_UNKNOWN)
            restarts[i] = value;
        part->last = value;
    }
    monitor_driver_counters_combine(port, values, now);
    monitor_driver_counters_combine(port, steps, grown);
    monitor_driver_counters_combine(port, restarts, restarted);
    for (size_t i = 0; i < MONITOR_SLOTS; i++) {
        if (now[i] == MONITOR_UNKNOWN)
            continue;
        /* A reset of the whole is passed on, which keeps the total equal to the driver's. */
        if (account->slots[i] == MONITOR_UNKNOWN || restarted[i] == now[i])
            account->slots[i] = now[i];
        else
            monitor_add_total(&account->slots[i], grown[i]);
        now[i] = account->slots[i];
    }
    monitor_port_set_slots(port, now);
}

static void sum_errors(struct account *account, struct monitor_row *row)
{
    if (account->errors == MONITOR_UNKNOWN)
        account->errors = monitor_error_total(row);
    for (int i = 0; i < MONITOR_COUNTERS; i++) {
        if (row->total[i] == MONITOR_UNKNOWN)
            continue;
        if (monitor_counters[i].kind == MONITOR_ERROR && row->total[i] >= account->last[i])
            account->errors += row->total[i] - account->last[i];
        account->last[i] = row->total[i];
    }
    row->total[MONITOR_errors] = account->errors;
}

void monitor_ledger_follow(struct monitor_ledger *ledger, struct monitor_port *port)
{
    struct account *account = util_table_get(&ledger->ports, port->row.key);

    if (!account) {
        account = util_allocate(sizeof(*account));
        memset(account->slots, 0xff, sizeof(account->slots));
        memset(account->last, 0xff, sizeof(account->last));
        account->errors = MONITOR_UNKNOWN;
        util_put(&ledger->ports, port->row.key, account);
    }
    if (port->driver_counter_count)
        follow_parts(account, port);
    sum_errors(account, &port->row);
    account->was_up |= port->fact[MONITOR_UP] == 1;
    if (account->was_up && port->fact[MONITOR_UP] == 0)
        port->fact[MONITOR_WAS_UP] = 1;
}

void monitor_ledger_clear(struct monitor_ledger *ledger)
{
    util_table_for_each (slot, &ledger->ports) {
        free(((struct account *)slot->value)->parts);
        free(slot->value);
    }
    util_table_clear(&ledger->ports);
}
