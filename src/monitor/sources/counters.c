/* From a port's driver counters to the common ones, by the table of drivers.c. */
#include <string.h>

#include "monitor/sources/drivers.h"

#define GROWTH 64

/* The priority that `name` has under `pattern`, or -1. */
static int match(const char *pattern, const char *name)
{
    int priority = MONITOR_LINK_WIDE;

    for (; *pattern; pattern++, name++) {
        if (*pattern == '#' && *name >= '0' && *name <= '7')
            priority = *name - '0';
        else if (*pattern != *name)
            return -1;
    }
    return *name ? -1 : priority;
}

static void find_recipe(struct monitor_driver_counter *counter, const char *name)
{
    for (size_t i = 0; i < monitor_recipe_count; i++) {
        if (monitor_recipes[i].folder != counter->folder)
            continue;
        for (const char *const *pattern = monitor_recipes[i].names; *pattern; pattern++) {
            int priority = match(*pattern, name);

            if (priority >= 0) {
                counter->recipe = (uint8_t)i;
                counter->priority =
                    monitor_recipes[i].any_priority ? MONITOR_ANY_PRIORITY : priority;
                return;
            }
        }
    }
}

static bool has_name(const struct monitor_port *port, const char *name)
{
    for (size_t i = 0; i < port->driver_counter_count; i++) {
        const char *other = port->driver_counters[i].name;

        if (other[0] == name[0] && !strcmp(other, name))
            return true;
    }
    return false;
}

struct monitor_driver_counter *monitor_driver_counter_add(struct monitor_port *port,
                                                          enum monitor_folder folder,
                                                          const char *leg, const char *name)
{
    struct monitor_driver_counter counter = {
        .folder = folder, .value = MONITOR_UNKNOWN, .recipe = MONITOR_NO_RECIPE};
    size_t count = port->driver_counter_count;

    if (count == MONITOR_DRIVER_COUNTERS ||
        strlen(leg) + 1 + strlen(name) > sizeof(counter.name) - !!*leg)
        return NULL;
    find_recipe(&counter, name);
    counter.mapped = counter.recipe != MONITOR_NO_RECIPE;
    if (folder >= MONITOR_IN_ETHTOOL ? !counter.mapped : has_name(port, name))
        return NULL;
    stpcpy(stpcpy(stpcpy(counter.name, leg), *leg ? "/" : ""), name);
    if (count % GROWTH == 0)
        port->driver_counters =
            util_resize(port->driver_counters, count + GROWTH, sizeof(*port->driver_counters));
    port->driver_counters[port->driver_counter_count++] = counter;
    return &port->driver_counters[count];
}

struct monitor_driver_counter *
monitor_driver_counters_copy(const struct monitor_driver_counter *counters, size_t count)
{
    size_t size = sizeof(*counters);

    return count
               ? memcpy(util_resize(NULL, util_align(count, GROWTH), size), counters, count * size)
               : NULL;
}

static bool is_traffic(enum monitor_counter counter)
{
    return monitor_counters[counter].kind == MONITOR_TRAFFIC;
}

static void raise_to(uint64_t *total, uint64_t value)
{
    if (value != MONITOR_UNKNOWN && (*total == MONITOR_UNKNOWN || value > *total))
        *total = value;
}

void monitor_driver_counters_combine(const struct monitor_port *port, const uint64_t *amounts,
                                     uint64_t slots[MONITOR_SLOTS])
{
    uint64_t sums[MONITOR_NO_RECIPE];

    memset(sums, 0xff, sizeof(sums));
    memset(slots, 0xff, MONITOR_SLOTS * sizeof(*slots));
    for (size_t i = 0; i < port->driver_counter_count; i++) {
        const struct monitor_driver_counter *part = &port->driver_counters[i];

        if (part->recipe == MONITOR_NO_RECIPE)
            continue;
        int counter = monitor_recipes[part->recipe].counter,
            row = counter - MONITOR_FIRST_BY_PRIORITY;
        if (row >= 0) {
            monitor_add_total(&slots[MONITOR_COUNTERS + row * MONITOR_PRIORITIES + part->priority],
                              amounts[i]);
            monitor_add_total(&slots[counter], amounts[i]);
        } else if (!is_traffic(counter)) {
            monitor_add_total(&sums[part->recipe], amounts[i]);
        }
    }
    for (size_t i = 0; i < monitor_recipe_count; i++)
        raise_to(&slots[monitor_recipes[i].counter], sums[i]);
    raise_to(&slots[MONITOR_rx_discards], slots[MONITOR_priority_discards]);
}

void monitor_port_set_slots(struct monitor_port *port, const uint64_t slots[MONITOR_SLOTS])
{
    for (int i = 0; i < MONITOR_COUNTERS; i++)
        if (!is_traffic(i))
            port->row.total[i] = slots[i];
    memcpy(port->by_priority, slots + MONITOR_COUNTERS, sizeof(port->by_priority));
}

/* Sets the counters of traffic, and finds those of any kind that have stopped at their maximum. */
static void follow_recipes(struct monitor_port *port)
{
    bool failed[MONITOR_NO_RECIPE] = {0}, passed_over[MONITOR_NO_RECIPE] = {0},
         settled[MONITOR_COUNTERS] = {0};
    uint64_t sums[MONITOR_NO_RECIPE];

    memset(sums, 0xff, sizeof(sums));
    for (size_t i = 0; i < port->driver_counter_count; i++) {
        const struct monitor_driver_counter *part = &port->driver_counters[i];

        if (part->recipe != MONITOR_NO_RECIPE) {
            failed[part->recipe] |= part->failed;
            monitor_add_total(&sums[part->recipe], part->value);
        }
    }
    for (size_t i = 0; i < monitor_recipe_count; i++) {
        const struct monitor_recipe *recipe = &monitor_recipes[i];
        bool traffic = is_traffic(recipe->counter);
        uint64_t bit = UINT64_C(1) << recipe->counter;

        passed_over[i] = traffic && settled[recipe->counter];
        /* Standing in another source, or a part of the sum, would look like a jump. */
        settled[recipe->counter] |= traffic && failed[i];
        if (settled[recipe->counter] || sums[i] == MONITOR_UNKNOWN ||
            sums[i] > UINT64_MAX / recipe->unit)
            continue;
        bool stuck = recipe->bits && sums[i] == (UINT64_C(1) << recipe->bits) - 1;
        port->stuck = stuck ? port->stuck | bit : port->stuck & ~bit;
        settled[recipe->counter] = !stuck;
        if (traffic)
            port->row.total[recipe->counter] = sums[i] * recipe->unit;
    }
    for (size_t i = 0; i < port->driver_counter_count; i++) {
        struct monitor_driver_counter *part = &port->driver_counters[i];

        part->mapped = part->recipe != MONITOR_NO_RECIPE && !passed_over[part->recipe];
    }
}

static bool has_any(const struct monitor_port *port, const enum monitor_counter *counters)
{
    for (; *counters != MONITOR_COUNTERS; counters++)
        if (port->row.total[*counters] != MONITOR_UNKNOWN)
            return true;
    return false;
}

#define HAS(port, ...) has_any(port, (const enum monitor_counter[]){__VA_ARGS__, MONITOR_COUNTERS})

static void list_what_lacks(struct monitor_port *port)
{
    bool ethernet = strcmp(port->link_layer, "InfiniBand") != 0;
    unsigned read[MONITOR_IN_NET + 1] = {0}, known[MONITOR_IN_NET + 1] = {0};

    for (size_t i = 0; i < port->driver_counter_count; i++) {
        read[port->driver_counters[i].folder]++;
        known[port->driver_counters[i].folder] +=
            port->driver_counters[i].recipe != MONITOR_NO_RECIPE;
    }
    /* On Ethernet, the InfiniBand counters of link errors may exist and never count. */
    bool statistics = !ethernet || known[MONITOR_IN_ETHTOOL];
    const struct {
        const char *word;
        bool has;
    } sources[] = {
        {"driver", known[MONITOR_IN_HW_COUNTERS] || !read[MONITOR_IN_HW_COUNTERS]},
        {"traffic", HAS(port, MONITOR_tx_bytes, MONITOR_tx_packets)},
        {"loss", HAS(port, MONITOR_sequence_naks_received, MONITOR_timeouts,
                     MONITOR_retransmitted_packets)},
        {"ethtool", statistics},
        {"link", !statistics || HAS(port, MONITOR_fcs_errors, MONITOR_symbol_errors)},
        {"pause", !statistics || !ethernet ||
                      HAS(port, MONITOR_pause_frames_received, MONITOR_pause_microseconds_received,
                          MONITOR_pause_frames_sent, MONITOR_pause_microseconds_sent)},
    };
    char *end = port->lacks;

    for (size_t i = 0; i < UTIL_COUNT(sources); i++)
        if (!sources[i].has)
            end = stpcpy(stpcpy(end, end == port->lacks ? "" : ","), sources[i].word);
}

void monitor_driver_counters_map(struct monitor_port *port)
{
    uint64_t values[MONITOR_DRIVER_COUNTERS], slots[MONITOR_SLOTS];

    for (size_t i = 0; i < port->driver_counter_count; i++)
        values[i] = port->driver_counters[i].value;
    monitor_driver_counters_combine(port, values, slots);
    monitor_port_set_slots(port, slots);
    follow_recipes(port);
    list_what_lacks(port);
}
