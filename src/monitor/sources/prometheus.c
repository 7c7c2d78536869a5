/*
 * Reads the cluster from a Prometheus server's query API, in three rounds of parallel queries: the
 * hosts, an outline of every port, and the details. The server's time goes by the series, so a
 * large cluster's details are asked only of the hosts that have most errors or that the user chose.
 */
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "monitor/model/metrics.h"
#include "monitor/sources/watch.h"

#define MAX_QUERIES (2 * MONITOR_COUNTERS + 48)
#define SMALL_CLUSTER 128 /* hosts */
#define WORST_PORTS 32
#define PARALLEL_QUERIES 4
#define LISTED_FAILURES 6
#define SHORTEST_SECRET 6
#define MAX_FLOWS "5000" /* the busiest, of each kind */
#define MEMORY "[1h]"    /* how long a host that is down keeps its name and addresses */

enum use {
    VALUE,
    RATE,
    HOST, /* makes a host */
    DOWN, /* makes a host that is down */
};

struct round {
    const struct monitor_watch *watch;
    struct monitor_snapshot *snapshot;
    struct monitor_request requests[MAX_QUERIES];
    struct query {
        char metric[96];
        enum use use;
    } queries[MAX_QUERIES];
    size_t count;
    const struct query *answered; /* the one being read */
    size_t failures;              /* in this round */
    unsigned all_failures;
    char cause[200];    /* of the last */
    bool hosts_unknown; /* their query failed, so any series makes one */
};

/* Takes over `expression`. */
static void ask(struct round *round, enum use use, const char *metric, char *expression)
{
    char *escaped = monitor_url_escape(expression), when[48] = "";

    if (round->watch->at)
        snprintf(when, sizeof(when), "&time=%.3f", round->watch->at);
    round->requests[round->count] = (struct monitor_request){
        .url = monitor_format("%s/api/v1/query", round->watch->prometheus.base),
        .form = monitor_format("query=%s%s", escaped, when),
        .access = &round->watch->access};
    round->queries[round->count].use = use;
    MONITOR_SET(round->queries[round->count].metric, metric);
    round->count++;
    free(escaped);
    free(expression);
}

/* What surrounds a selector in a query. */
struct wrapping {
    const char *before, *matcher, *after;
};

static const struct wrapping busiest = {"topk(" MAX_FLOWS ", ", "", ")"};

static void ask_counter(struct round *round, enum use use, const char *prefix, const char *name,
                        const struct wrapping *wrap)
{
    char *metric = monitor_format("%s%s_total", prefix, name);

    if (use == RATE)
        ask(round, use, metric,
            monitor_format("%srate(%s%s[%.0fs])%s", wrap->before, metric, wrap->matcher,
                           round->watch->window, wrap->after));
    else
        ask(round, use, metric,
            monitor_format("%s%s%s%s", wrap->before, metric, wrap->matcher, wrap->after));
    free(metric);
}

static void ask_gauge(struct round *round, const char *prefix, const char *name,
                      const char *matcher)
{
    char *metric = monitor_format("%s%s", prefix, name);

    ask(round, VALUE, metric, monitor_format("%s%s", metric, matcher));
    free(metric);
}

/* Appends a regular expression for `text`, of at most twice its length, for a `raw string`. */
static char *add_literal(char *end, const char *text)
{
    for (; *text; text++) {
        if (strchr("\\.+*?()|[]{}^$", *text))
            *end++ = '\\';
        *end++ = *text == '`' ? '.' : *text;
    }
    *end = '\0';
    return end;
}

static void take_series(void *context, struct monitor_sample *sample)
{
    const struct round *round = context;
    enum use use = round->answered->use;
    const char *instance = sample->labels[MONITOR_LABEL_INSTANCE];

    if (!instance || !*instance)
        return;
    struct monitor_host *host = use == HOST || use == DOWN || round->hosts_unknown
                                    ? monitor_host_get(round->snapshot, instance)
                                    : monitor_host_find(round->snapshot, instance);
    sample->name = round->answered->metric;
    sample->is_rate = use == RATE;
    if (use == DOWN)
        MONITOR_SET(host->problem, "Prometheus cannot scrape it");
    else if (host && (!*host->problem || use != RATE))
        monitor_sample_take(round->snapshot, host, sample);
}

static void mask(char *text, const char *secret)
{
    for (size_t length = strlen(secret); (text = strstr(text, secret)); text += length)
        memset(text, '*', length);
}

/* A server, or a proxy before it, may quote the request. The caller frees the result. */
static char *without_secrets(const struct round *round, const char *text)
{
    const struct monitor_access *access = &round->watch->access;
    char *copy = monitor_format("%s", text);

    if (access->token)
        mask(copy, access->token);
    for (size_t i = 0; i < access->header_count; i++) {
        /* Of "Authorization: Basic KEY", the key may be quoted alone. */
        const char *word = strrchr(access->headers[i], ' ') + 1;

        if (strlen(word) >= SHORTEST_SECRET)
            mask(copy, word);
    }
    return copy;
}

static void report_failure(struct round *round, const struct monitor_request *request)
{
    json_t *root = request->body ? json_loadb(request->body, request->length, 0, NULL) : NULL;
    const char *cause = json_string_value(json_object_get(root, "error"));

    if (!cause || request->status == 401 || request->status == 403)
        cause = *request->problem ? request->problem : "the answer is not that of its query API";
    char *shown = without_secrets(round, cause);
    MONITOR_SET(round->cause, shown);
    free(shown);
    json_decref(root);
    round->failures++;
    round->hosts_unknown |= round->answered->use == HOST;
    if (++round->all_failures <= LISTED_FAILURES)
        monitor_unseen_add(round->snapshot, "%s%s, whose query failed: %s",
                           round->answered->use == RATE ? "the rate of " : "",
                           round->answered->metric, round->cause);
}

/* What follows a key of an answer. Inside a string its quotes would be escaped. */
static const char *find_member(const char *body, const char *quoted_key, char first)
{
    for (const char *at = body; (at = strstr(at, quoted_key));) {
        at += strlen(quoted_key);
        at += strspn(at, ": \t\r\n");
        if (*at == first)
            return at;
    }
    return NULL;
}

/* Remote storage, Thanos and VictoriaMetrics answer with what they have, and say so. */
static void take_warnings(struct round *round, const char *body)
{
    const char *list = find_member(body, "\"warnings\"", '[');
    json_t *warnings = list ? json_loads(list, JSON_DISABLE_EOF_CHECK, NULL) : NULL, *warning;
    size_t i;

    json_array_foreach (warnings, i, warning) {
        if (!json_is_string(warning))
            continue;
        char *shown = without_secrets(round, json_string_value(warning));
        monitor_unseen_add(round->snapshot, "what Prometheus warns of: %s", shown);
        free(shown);
    }
    json_decref(warnings);
    if (find_member(body, "\"isPartial\"", 't'))
        monitor_unseen_add(round->snapshot, "what Prometheus warns of: its answer is partial");
}

static void take_answer(void *context, size_t index)
{
    struct round *round = context;
    struct monitor_request *request = &round->requests[index];

    round->answered = &round->queries[index];
    if (!*request->problem)
        take_warnings(round, request->body);
    if (*request->problem || !monitor_vector_read(request->body, take_series, round))
        report_failure(round, request);
    free(request->body);
    request->body = NULL;
}

/* Returns whether any query was answered. */
static bool run(struct round *round)
{
    round->failures = 0;
    monitor_http_fetch(
        round->requests, round->count,
        &(struct monitor_fetch){PARALLEL_QUERIES, round->watch->timeout, take_answer, round});
    bool answered = round->failures < round->count;
    while (round->count)
        monitor_request_clear(&round->requests[--round->count]);
    return answered;
}

static bool give_up(const struct round *round)
{
    snprintf(round->snapshot->note, sizeof(round->snapshot->note),
             "cannot query Prometheus at %.60s: %.160s", round->watch->prometheus.instance,
             round->cause);
    return false;
}

static void ask_for_hosts(struct round *round)
{
    ask(round, HOST, MONITOR_HOST_INFO, monitor_format(MONITOR_HOST_INFO));
    ask(round, DOWN, "up",
        monitor_format("up == 0 and on (job) (last_over_time(" MONITOR_HOST_INFO MEMORY
                       ") or up{job=~\".*verbena.*\"})"));
}

/* What is asked of every port, however large the cluster: the signs that `errors` leaves out. */
static bool is_in_outline(int counter)
{
    return counter == MONITOR_tx_bytes || counter == MONITOR_rx_bytes ||
           counter == MONITOR_errors || counter == MONITOR_link_downs ||
           counter == MONITOR_retransmitted_packets || counter == MONITOR_pcie_stalled_seconds ||
           counter == MONITOR_fec_corrected_bits || counter >= MONITOR_pause_frames_sent;
}

static void ask_for_rates(struct round *round, const char *prefix, bool outline,
                          const char *matcher)
{
    for (int i = 0; i < MONITOR_COUNTERS; i++) {
        enum monitor_counter_kind kind = monitor_counters[i].kind;
        /* For these, 0 and unknown have to be told apart. */
        bool in_full = kind == MONITOR_TRAFFIC || kind == MONITOR_SUMMARY ||
                       i == MONITOR_sequence_naks_received;

        if (is_in_outline(i) == outline && i != MONITOR_tx_wait_ticks)
            ask_counter(round, RATE, prefix, monitor_counters[i].metric,
                        &(struct wrapping){"", matcher, in_full ? "" : " > 0"});
    }
}

static void ask_for_outline(struct round *round)
{
    ask_gauge(round, MONITOR_PORT_PREFIX, "link_info", "");
    ask_for_rates(round, MONITOR_PORT_PREFIX, true, "");
    ask_gauge(round, MONITOR_PORT_PREFIX, monitor_facts[MONITOR_PROCESS_COUNT].key, "");
    ask_gauge(round, MONITOR_PORT_PREFIX, "stuck", "");
    ask_gauge(round, MONITOR_SWITCH_PREFIX, "info", "");
    ask_gauge(round, "verbena_host_", "unread_processes", " > 0");
    ask_gauge(round, "verbena_host_", "unseen_queue_pairs", " > 0");
}

/* Errors for each byte; a port that carries nothing counts as carrying a little. */
static double error_share(const struct monitor_row *port)
{
    return fmax(port->rate[MONITOR_errors], 0) /
           (fmax(port->rate[MONITOR_tx_bytes], 0) + fmax(port->rate[MONITOR_rx_bytes], 0) + 1e6);
}

static int compare_error_shares(const void *left, const void *right)
{
    double a = error_share(*(void *const *)left), b = error_share(*(void *const *)right);

    return (a < b) - (a > b);
}

static void choose_hosts(const struct round *round, const char *detailed, struct util_table *chosen)
{
    struct monitor_rows *ports = &round->snapshot->ports;
    const struct monitor_pattern *pattern = &round->watch->hosts;

    monitor_each (struct monitor_host, host, &round->snapshot->hosts)
        if (!strcmp(host->instance, detailed) ||
            (chosen->count < SMALL_CLUSTER && (monitor_pattern_matches(pattern, host->name) ||
                                               monitor_pattern_matches(pattern, host->instance))))
            util_put(chosen, host->row.key, host);
    if (ports->count)
        qsort(ports->items, ports->count, sizeof(*ports->items), compare_error_shares);
    for (size_t i = 0; i < UTIL_MIN(ports->count, WORST_PORTS); i++)
        util_put(chosen, ports->items[i]->host->row.key, ports->items[i]->host);
}

/* The matcher of the hosts whose details are wanted. The caller frees it. */
static char *match_hosts(const struct round *round, const char *detailed)
{
    struct util_table chosen = {0};

    if (round->snapshot->hosts.count <= SMALL_CLUSTER)
        return monitor_format("%s", "");
    choose_hosts(round, detailed, &chosen);
    char *text = util_allocate(chosen.count * 3 * MONITOR_HOST_NAME + 32);
    char *end = stpcpy(text, "{instance=~`");
    util_table_for_each (slot, &chosen) {
        end = add_literal(end, ((const struct monitor_host *)slot->value)->instance);
        *end++ = '|';
    }
    stpcpy(end - (end[-1] == '|'), "`}");
    monitor_each (struct monitor_port, port, &round->snapshot->ports)
        port->outlined =
            port->source != MONITOR_SFLOW && !util_table_get(&chosen, port->row.host->row.key);
    util_table_clear(&chosen);
    return text;
}

static void ask_for_details(struct round *round, const char *detailed)
{
    char *matcher = match_hosts(round, detailed);
    bool switches = false, credits = false;

    ask_for_rates(round, MONITOR_PORT_PREFIX, false, matcher);
    ask_gauge(round, MONITOR_PORT_PREFIX, "info", matcher);
    /* Waiting for credits is InfiniBand's pause. */
    monitor_each (struct monitor_port, port, &round->snapshot->ports)
        credits |= !strcmp(port->link_layer, "InfiniBand");
    ask_counter(round, RATE, MONITOR_PORT_PREFIX, monitor_counters[MONITOR_tx_wait_ticks].metric,
                &(struct wrapping){"", credits ? "" : matcher, " > 0"});
    free(matcher);
    monitor_each (struct monitor_host, host, &round->snapshot->hosts)
        switches |= host->is_switch;
    if (switches) {
        ask_gauge(round, MONITOR_SWITCH_PREFIX, "link_info", "");
        ask_for_rates(round, MONITOR_SWITCH_PREFIX, true, "");
        ask_for_rates(round, MONITOR_SWITCH_PREFIX, false, "");
    }
}

static void ask_for_flows(struct round *round)
{
    for (enum use use = VALUE; use <= RATE; use++) {
        ask_counter(round, use, MONITOR_FLOW_PREFIX, "bytes", &busiest);
        ask_counter(round, use, MONITOR_SFLOW_PREFIX, MONITOR_DROPPED, &busiest);
        for (int i = MONITOR_tx_bytes; i <= MONITOR_rx_bytes; i++)
            ask_counter(round, use, MONITOR_PEER_PREFIX, monitor_counters[i].metric, &busiest);
        for (int i = MONITOR_tx_payload_bytes; i <= MONITOR_rx_payload_bytes; i++)
            ask_counter(round, use, MONITOR_PEER_PREFIX, monitor_counters[i].metric, &busiest);
    }
}

/* The sums of the same peers as the counts, so that each mean has both. */
static void ask_for_latency(struct round *round)
{
    static const char count[] = MONITOR_PEER_PREFIX MONITOR_LATENCY "_count";
    static const char sum[] = MONITOR_PEER_PREFIX MONITOR_LATENCY "_sum";
    double window = round->watch->window;
    char *counts = monitor_format("topk(" MAX_FLOWS ", rate(%s[%.0fs]))", count, window);

    ask(round, RATE, sum, monitor_format("rate(%s[%.0fs]) and %s", sum, window, counts));
    ask(round, RATE, count, counts);
}

static void ask_for_trouble_of_flows(struct round *round)
{
    bool sampled = false, own = false;

    monitor_each (struct monitor_flow, flow, &round->snapshot->flows) {
        sampled |= flow->source == MONITOR_SFLOW;
        own |= flow->source == MONITOR_VERBENA;
    }
    for (enum use use = VALUE; use <= RATE; use++) {
        for (size_t i = 0; own && i < UTIL_COUNT(monitor_peer_counters); i++) {
            const struct monitor_counter_info *info =
                &monitor_counters[monitor_peer_counters[i].counter];

            if (info->kind != MONITOR_TRAFFIC)
                ask_counter(round, use, MONITOR_PEER_PREFIX, info->metric, &busiest);
        }
        if (own) {
            ask_counter(round, use, MONITOR_PEER_PREFIX, MONITOR_OPERATIONS, &busiest);
            ask_counter(round, use, MONITOR_PEER_PREFIX, MONITOR_READ_PAYLOAD, &busiest);
        }
        if (sampled) {
            ask_counter(round, use, MONITOR_FLOW_PREFIX, "sequence_naks", &busiest);
            ask_counter(round, use, MONITOR_FLOW_PREFIX, "cnps", &busiest);
        }
    }
    if (own)
        ask_for_latency(round);
}

/* A short run on Verbena may be over by its port's first scrape, and leave totals but no rate. */
static void ask_for_verbena_totals(struct round *round)
{
    static const enum monitor_counter counters[] = {
        MONITOR_tx_packets,         MONITOR_rx_packets, MONITOR_sequence_naks_received,
        MONITOR_sequence_naks_sent, MONITOR_timeouts,   MONITOR_duplicates,
        MONITOR_faults_injected};
    char names[1024] = "|";

    monitor_each (struct monitor_port, port, &round->snapshot->ports) {
        char name[2 * MONITOR_NAME + 2] = "|";

        if (port->source != MONITOR_VERBENA)
            continue;
        stpcpy(add_literal(name + 1, port->device), "|");
        size_t length = strlen(names);
        if (!strstr(names, name) && length + strlen(name) < sizeof(names))
            stpcpy(names + length, name + 1);
    }
    char *matcher = monitor_format("{device=~`%s`}", names + 1);
    for (size_t i = 0; names[1] && i < UTIL_COUNT(counters); i++)
        ask_counter(round, VALUE, MONITOR_PORT_PREFIX, monitor_counters[counters[i]].metric,
                    &(struct wrapping){"", matcher, ""});
    free(matcher);
}

/* Such flows are traced programs', whose peers may be GIDs or LIDs. */
static bool any_without_wire_bytes(const struct monitor_snapshot *snapshot)
{
    monitor_each (struct monitor_flow, flow, &snapshot->flows)
        if (monitor_bytes_counter(&flow->row, MONITOR_tx_bytes) != MONITOR_tx_bytes)
            return true;
    return false;
}

/* What is worth asking only in the light of the earlier rounds. */
static void ask_for_the_rest(struct round *round)
{
    bool any_down = false, any_flows = round->snapshot->flows.count || round->snapshot->drops.count;

    monitor_each (struct monitor_host, host, &round->snapshot->hosts)
        any_down |= *host->problem != '\0';
    if (any_down)
        ask(round, VALUE, MONITOR_HOST_INFO,
            monitor_format("last_over_time(" MONITOR_HOST_INFO MEMORY
                           ") unless on (instance) " MONITOR_HOST_INFO));
    if (any_flows)
        ask_gauge(round, MONITOR_PORT_PREFIX, "address_info", "");
    if (any_without_wire_bytes(round->snapshot))
        ask_gauge(round, MONITOR_PORT_PREFIX, "gid_info", "");
    if (any_flows && any_down)
        ask(round, VALUE, MONITOR_PORT_PREFIX "address_info",
            monitor_format("last_over_time(" MONITOR_PORT_PREFIX "address_info" MEMORY
                           ") and on (instance) up == 0"));
    ask_for_trouble_of_flows(round);
    ask_for_verbena_totals(round);
}

static void tidy(const struct monitor_watch *watch, struct monitor_snapshot *snapshot)
{
    bool any_totals = false, any_rates = false;

    monitor_each (struct monitor_port, port, &snapshot->ports) {
        any_totals |= !*port->row.host->problem;
        any_rates |=
            !isnan(port->row.rate[MONITOR_tx_packets]) || !isnan(port->row.rate[MONITOR_tx_bytes]);
        monitor_forget_stuck_rates(&port->row, port->stuck);
    }
    if (!snapshot->hosts.count)
        snprintf(snapshot->note, sizeof(snapshot->note),
                 "Prometheus has no metrics from verbena export %s",
                 watch->at ? "at that time" : "now");
    else if (any_totals && !any_rates)
        snprintf(snapshot->note, sizeof(snapshot->note),
                 "no rates: they need two scrapes within --window, which is %gs", watch->window);
}

bool monitor_prometheus_read(const struct monitor_watch *watch, struct monitor_snapshot *snapshot,
                             const char *detailed)
{
    struct round round = {.watch = watch, .snapshot = snapshot};

    snapshot->seconds = watch->window;
    if (watch->at)
        snapshot->time = watch->at;
    ask_for_hosts(&round);
    if (!run(&round))
        return give_up(&round);
    ask_for_outline(&round);
    ask_for_flows(&round);
    if (!run(&round))
        return give_up(&round);
    ask_for_details(&round, detailed);
    ask_for_the_rest(&round);
    run(&round);
    if (round.all_failures && !snapshot->hosts.count)
        return give_up(&round);
    if (round.all_failures > LISTED_FAILURES)
        monitor_unseen_add(snapshot, "%u more metrics whose queries failed",
                           round.all_failures - LISTED_FAILURES);
    tidy(watch, snapshot);
    return true;
}
