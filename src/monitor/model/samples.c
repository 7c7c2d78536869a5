/* Puts samples, from an exporter's text or from Prometheus, back into the model. */
#include <pthread.h>
#include <stdlib.h>

#include "common/util/endpoint.h"
#include "monitor/model/metrics.h"
#include "monitor/model/work.h"

enum subject {
    HOST,
    PORT,
    SWITCH_PORT,
    PEER,
    FLOW,
    DROP
};
enum aspect {
    COUNTER,
    FACT,
    INFO,
    LINK_INFO,
    ADDRESS,
    GID,
    STUCK,
    WORK,
};

struct place {
    uint8_t subject, aspect, index;
};

static struct place place_list[2 * (MONITOR_COUNTERS + MONITOR_FACTS) + 48];
static struct util_table places; /* by the key of a metric's name */

static void add_place(const char *prefix, const char *name, struct place place)
{
    char *whole = monitor_format("%s%s%s", prefix, name, place.aspect == COUNTER ? "_total" : "");

    place_list[places.count] = place;
    util_put(&places, monitor_key_text(0, whole), &place_list[places.count]);
    free(whole);
}

static void list_places(void)
{
    for (int subject = PORT; subject <= SWITCH_PORT; subject++) {
        const char *prefix = subject == PORT ? MONITOR_PORT_PREFIX : MONITOR_SWITCH_PREFIX;

        for (int i = 0; i < MONITOR_COUNTERS; i++)
            add_place(prefix, monitor_counters[i].metric, (struct place){subject, COUNTER, i});
        for (int i = 0; i < MONITOR_FACTS; i++)
            add_place(prefix, monitor_facts[i].key, (struct place){subject, FACT, i});
        add_place(prefix, "link_info", (struct place){subject, LINK_INFO, 0});
        add_place(prefix, "info", (struct place){subject, INFO, 0});
    }
    for (size_t i = 0; i < UTIL_COUNT(monitor_peer_counters); i++) {
        enum monitor_counter counter = monitor_peer_counters[i].counter;

        add_place(MONITOR_PEER_PREFIX, monitor_counters[counter].metric,
                  (struct place){PEER, COUNTER, counter});
    }
    for (size_t i = 0; i < UTIL_COUNT(monitor_sampled_counters); i++)
        add_place(MONITOR_FLOW_PREFIX, monitor_sampled_counters[i].name,
                  (struct place){FLOW, COUNTER, monitor_sampled_counters[i].counter});
    add_place(MONITOR_PORT_PREFIX, "address_info", (struct place){PORT, ADDRESS, 0});
    add_place(MONITOR_PORT_PREFIX, "gid_info", (struct place){PORT, GID, 0});
    add_place(MONITOR_PEER_PREFIX, MONITOR_OPERATIONS "_total", (struct place){PEER, WORK, 0});
    add_place(MONITOR_PEER_PREFIX, MONITOR_READ_PAYLOAD "_total",
              (struct place){PEER, WORK, MONITOR_READ_BYTES});
    add_place(MONITOR_PEER_PREFIX, MONITOR_LATENCY "_sum",
              (struct place){PEER, WORK, MONITOR_LATENCY_SUM});
    add_place(MONITOR_PEER_PREFIX, MONITOR_LATENCY "_count",
              (struct place){PEER, WORK, MONITOR_LATENCY_COUNT});
    add_place("verbena_host_", "unseen_queue_pairs", (struct place){HOST, FACT, 1});
    add_place(MONITOR_PORT_PREFIX, "stuck", (struct place){PORT, STUCK, 0});
    add_place(MONITOR_SFLOW_PREFIX, MONITOR_DROPPED,
              (struct place){DROP, COUNTER, MONITOR_tx_discards});
    add_place("verbena_host_", "unread_processes", (struct place){HOST, FACT, 0});
    add_place(MONITOR_HOST_INFO, "", (struct place){HOST, INFO, 0});
}

static const struct place *place_of(const char *name)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, list_places);
    return util_table_get(&places, monitor_key_text(0, name));
}

void monitor_sample_label(struct monitor_sample *sample, const char *name, const char *value)
{
    static const char *const names[MONITOR_LABELS] = {"device",
                                                      "port",
                                                      "instance",
                                                      "peer",
                                                      "agent",
                                                      "ifindex",
                                                      "src",
                                                      "dst",
                                                      "dscp",
                                                      "address",
                                                      "counter",
                                                      "nodename",
                                                      "interface",
                                                      "model",
                                                      "link_layer",
                                                      "driver",
                                                      "lacks",
                                                      "input",
                                                      "reason",
                                                      "operation",
                                                      "gid",
                                                      "lid",
                                                      MONITOR_LINK_INFO_LABELS};

    for (int i = 0; i < MONITOR_LABELS; i++) {
        if (name[0] == names[i][0] && !strcmp(name, names[i])) {
            sample->labels[i] = value;
            return;
        }
    }
}

static const char *label(const struct monitor_sample *sample, enum monitor_label which)
{
    return sample->labels[which] ? sample->labels[which] : "";
}

static uint32_t number_label(const struct monitor_sample *sample, enum monitor_label which)
{
    return (uint32_t)strtoul(label(sample, which), NULL, 10);
}

static void take_count(struct monitor_row *row, int counter, const struct monitor_sample *sample)
{
    double value = sample->value * monitor_counter_scale(counter);
    bool by_priority = counter >= MONITOR_FIRST_BY_PRIORITY;

    if (!(value >= 0 && value < 0x1p64))
        return;
    if (sample->is_rate && by_priority)
        monitor_add_rate(&row->rate[counter], value);
    else if (sample->is_rate)
        row->rate[counter] = value;
    else if (by_priority)
        monitor_add_total(&row->total[counter], (uint64_t)round(value));
    else
        row->total[counter] = (uint64_t)value;
}

/* Counter 0 stands for that of the sample's operation. */
static void take_work(struct monitor_row *row, int counter, const struct monitor_sample *sample)
{
    double value = sample->value * (counter == MONITOR_LATENCY_SUM ? 1e9 : 1);

    if (!counter) {
        while (strcmp(label(sample, MONITOR_LABEL_OPERATION), monitor_operation_names[counter]) !=
               0)
            if (++counter == COUNTERS_OPERATIONS)
                return;
    }
    if (!(value >= 0 && value < 0x1p63))
        return;
    if (sample->is_rate)
        monitor_work_of(row)->rate[counter] = value;
    else
        monitor_work_of(row)->total[counter] = (uint64_t)round(value);
}

static void take_address(struct monitor_port *port, const char *text)
{
    struct in6_addr address;

    if (util_address_parse(text, &address))
        monitor_port_add_address(port, &address);
}

/* Those that info and link_info have, either of which may come first. */
static void take_texts(struct monitor_port *port, const struct monitor_sample *sample)
{
    const struct {
        enum monitor_label label;
        char *text;
        size_t size;
    } texts[] = {
        {MONITOR_LABEL_INTERFACE, port->interface, sizeof(port->interface)},
        {MONITOR_LABEL_MODEL, port->model, sizeof(port->model)},
        {MONITOR_LABEL_LINK_LAYER, port->link_layer, sizeof(port->link_layer)},
        {MONITOR_LABEL_DRIVER, port->driver, sizeof(port->driver)},
        {MONITOR_LABEL_LACKS, port->lacks, sizeof(port->lacks)},
    };

    for (size_t i = 0; i < UTIL_COUNT(texts); i++)
        if (sample->labels[texts[i].label])
            monitor_copy(texts[i].text, texts[i].size, sample->labels[texts[i].label]);
}

static const enum monitor_fact link_facts[] = MONITOR_LINK_INFO_FACTS;

static bool has_link_label(const struct monitor_sample *sample, enum monitor_fact fact)
{
    size_t i = 0;

    while (link_facts[i] != fact)
        i++;
    return sample->labels[MONITOR_LABEL_LINK_INFO + i];
}

static void take_link_info(struct monitor_port *port, const struct monitor_sample *sample)
{
    for (size_t i = 0; i < UTIL_COUNT(link_facts); i++) {
        const char *text = sample->labels[MONITOR_LABEL_LINK_INFO + i];
        double value = text ? strtod(text, NULL) : NAN;

        if (isfinite(value))
            port->fact[link_facts[i]] = value;
    }
    take_texts(port, sample);
    /* An older exporter gives `up` without `state`, and does not say what it lacks. */
    if (has_link_label(sample, MONITOR_UP) && !has_link_label(sample, MONITOR_STATE) &&
        !port->row.host->is_switch)
        MONITOR_SET(port->lacks, "release");
}

static void take_for_port(struct monitor_port *port, const struct place *place,
                          const struct monitor_sample *sample)
{
    switch (place->aspect) {
    case COUNTER:
        take_count(&port->row, place->index, sample);
        break;
    case FACT:
        port->fact[place->index] = isfinite(sample->value) ? sample->value : NAN;
        if (place->index == MONITOR_PROCESS_COUNT) {
            port->source = MONITOR_VERBENA;
            port->row.starts_at_zero = true;
        }
        break;
    case INFO:
        take_texts(port, sample);
        break;
    case LINK_INFO:
        take_link_info(port, sample);
        break;
    case ADDRESS:
        take_address(port, label(sample, MONITOR_LABEL_ADDRESS));
        break;
    case GID:
        if (!util_address_parse(label(sample, MONITOR_LABEL_GID), &port->gid))
            port->gid = in6addr_any;
        port->lid = (uint16_t)number_label(sample, MONITOR_LABEL_LID);
        break;
    default:
        for (int i = 0; i < MONITOR_COUNTERS; i++)
            if (!strcmp(monitor_counters[i].metric, label(sample, MONITOR_LABEL_COUNTER)))
                port->stuck |= UINT64_C(1) << i;
    }
}

static void take(struct monitor_snapshot *snapshot, struct monitor_host *host,
                 const struct place *place, const struct monitor_sample *sample)
{
    const char *device = label(sample, MONITOR_LABEL_DEVICE);
    const char *agent = label(sample, MONITOR_LABEL_AGENT);
    struct monitor_flow *flow;

    host->collects |= *agent != '\0';
    switch (place->subject) {
    case HOST:
        if (place->aspect == INFO)
            MONITOR_SET(host->name, label(sample, MONITOR_LABEL_NODENAME));
        else if (sample->value > 0 && sample->value < INT32_MAX)
            *(place->index ? &snapshot->unseen_qps : &snapshot->unread_processes) +=
                (unsigned)sample->value;
        break;
    case PORT:
        take_for_port(
            monitor_port_get(snapshot, host, device, number_label(sample, MONITOR_LABEL_PORT)),
            place, sample);
        break;
    case SWITCH_PORT:
        take_for_port(
            monitor_switch_port_get(snapshot, agent, number_label(sample, MONITOR_LABEL_IFINDEX)),
            place, sample);
        break;
    case PEER:
        flow = monitor_flow_get(&snapshot->flows, host, device, "",
                                label(sample, MONITOR_LABEL_PEER), -1);
        (place->aspect == WORK ? take_work : take_count)(&flow->row, place->index, sample);
        break;
    case DROP:
        flow = &monitor_drop_get(
                    snapshot, host, agent, label(sample, MONITOR_LABEL_SRC),
                    label(sample, MONITOR_LABEL_DST), number_label(sample, MONITOR_LABEL_IFINDEX),
                    number_label(sample, MONITOR_LABEL_INPUT), label(sample, MONITOR_LABEL_REASON))
                    ->flow;
        take_count(&flow->row, place->index, sample);
        break;
    default:
        flow = monitor_flow_get(&snapshot->flows, host, agent, label(sample, MONITOR_LABEL_SRC),
                                label(sample, MONITOR_LABEL_DST),
                                (int)number_label(sample, MONITOR_LABEL_DSCP));
        take_count(&flow->row, place->index, sample);
    }
}

bool monitor_sample_take(struct monitor_snapshot *snapshot, struct monitor_host *host,
                         const struct monitor_sample *sample)
{
    const struct place *place = place_of(sample->name);

    if (place)
        take(snapshot, host, place, sample);
    return place;
}

/* Unescapes a label's value in place. Returns what follows its closing quote, or NULL. */
static char *read_quoted(char *text)
{
    for (char *out = text; *text; text++) {
        if (*text == '"') {
            *out = '\0';
            return text + 1;
        }
        if (*text == '\\' && text[1])
            *out++ = *++text == 'n' ? '\n' : *text;
        else
            *out++ = *text;
    }
    return NULL;
}

/* Reads up to the closing brace, and returns what follows it; NULL if the line is malformed. */
static char *read_labels(char *text, struct monitor_sample *sample)
{
    while (*(text += strspn(text, ", ")) != '}') {
        char *name = text, *equals = strchr(text, '=');

        if (!equals || equals[1] != '"' || !(text = read_quoted(equals + 2)))
            return NULL;
        *equals = '\0';
        monitor_sample_label(sample, name, equals + 2);
    }
    return text + 1;
}

static bool read_line(struct monitor_snapshot *snapshot, struct monitor_host *host, char *line)
{
    struct monitor_sample sample = {.name = line};
    char *rest = line + strcspn(line, "{ \t"), *end;
    char separator = *rest;

    if (*line == '#' || !separator)
        return false;
    *rest++ = '\0';
    const struct place *place = place_of(sample.name);
    if (!place || (separator == '{' && !(rest = read_labels(rest, &sample))))
        return false;
    sample.value = strtod(rest, &end);
    if (end == rest)
        return false;
    take(snapshot, host, place, &sample);
    return true;
}

size_t monitor_metrics_read(struct monitor_snapshot *snapshot, struct monitor_host *host,
                            char *text)
{
    size_t taken = 0;

    for (char *line; (line = strsep(&text, "\n"));)
        taken += read_line(snapshot, host, line);
    return taken;
}
