/* Finds the ports that differ from their peers. docs/monitoring.md states the rules. */
#include <stdlib.h>
#include <string.h>

#include "monitor/sources/watch.h"
#include "monitor/views/table.h"

#define OUTLIER 5          /* times the peers' median */
#define ENOUGH_PEERS 5     /* with fewer, the culprit and its victims are the median */
#define QUIET_PACKETS 2000 /* an interval with fewer says little, so the totals speak */
#define LEAST_RATIO 1e-5
#define PAST_WEIGHT 0.35 /* puts what totals say below all that is happening now */

static void accuse(struct monitor_port *port, double score, char *finding)
{
    char *earlier = port->reason;

    if (!earlier) {
        port->reason = finding;
    } else {
        bool worst = score > port->suspicion;
        port->reason =
            monitor_format("%s; %s", worst ? finding : earlier, worst ? earlier : finding);
        free(earlier);
        free(finding);
    }
    port->suspicion = fmax(port->suspicion, score);
}

/* Settings: a port should be like those of its name on other hosts, or else like its model. */

struct setting {
    uint64_t group;
    double value;
    struct monitor_port *port;
    bool judged;
};

static int compare_settings(const void *left, const void *right)
{
    const struct setting *a = left, *b = right;

    if (a->group != b->group)
        return a->group < b->group ? -1 : 1;
    return (a->value > b->value) - (a->value < b->value);
}

static void accuse_of_setting(struct monitor_port *port, enum monitor_fact fact, double usual)
{
    double value = port->fact[fact];

    if (fact == MONITOR_MTU)
        accuse(port, 76, monitor_format("wrong MTU: %.0f where its peers have %.0f", value, usual));
    else if (value > usual)
        return;
    else if (fact == MONITOR_LINK_RATE)
        accuse(port, 72 + 12 * (1 - value / usual),
               monitor_format("slow link: %g Gb/s where its peers have %g", value * 8e-9,
                              usual * 8e-9));
    else if (fact == MONITOR_PCIE_LANES)
        accuse(port, 68 + 12 * (1 - value / usual),
               monitor_format("narrow PCIe link: x%.0f where its peers have x%.0f", value, usual));
    else
        accuse(port, 60, monitor_format("link down, while its peers are up"));
}

/* The length of the run of settings from `first` on that have its group and, if asked, value. */
static size_t run_length(const struct setting *first, const struct setting *end, bool same_value)
{
    const struct setting *next = first;

    while (next < end && next->group == first->group &&
           (!same_value || next->value == first->value))
        next++;
    return next - first;
}

static void judge_group(struct setting *group, size_t size, enum monitor_fact fact)
{
    const struct setting *end = group + size;
    size_t most = 0;
    double usual = NAN;

    for (size_t i = 0, length; i < size; i += length) {
        length = run_length(&group[i], end, true);
        if (length >= most) {
            most = length;
            usual = group[i].value;
        }
    }
    for (size_t i = 0, length; i < size; i += length) {
        length = run_length(&group[i], end, true);
        /* A large minority is a second kind of host. */
        bool odd = group[i].value != usual && (length == 1 || length * 3 <= most);
        for (struct setting *member = &group[i]; member < &group[i + length]; member++) {
            if (odd && !member->judged)
                accuse_of_setting(member->port, fact, usual);
            member->judged = true;
        }
    }
}

static void judge_groups(struct setting *settings, size_t count, enum monitor_fact fact,
                         size_t least)
{
    qsort(settings, count, sizeof(*settings), compare_settings);
    for (size_t i = 0, size; i < count; i += size) {
        size = run_length(&settings[i], settings + count, false);
        if (size >= least)
            judge_group(&settings[i], size, fact);
    }
}

static void judge_setting(struct monitor_snapshot *snapshot, enum monitor_fact fact)
{
    struct setting *settings = monitor_resize(NULL, snapshot->ports.count, sizeof(*settings));
    size_t count = 0;

    monitor_each (struct monitor_port, port, &snapshot->ports) {
        /* A switch's ports differ by design, and a port that is down has no settled speed. */
        if (port->source == MONITOR_SFLOW || isnan(port->fact[fact]) ||
            (fact != MONITOR_UP && port->fact[MONITOR_UP] == 0))
            continue;
        settings[count++] = (struct setting){monitor_key_text(port->number, port->device),
                                             port->fact[fact], port, false};
    }
    judge_groups(settings, count, fact, 3);
    for (size_t i = 0; i < count; i++)
        settings[i].group = monitor_key_text(settings[i].port->source, settings[i].port->model);
    /* An unused second port is no fault. */
    judge_groups(settings, count, fact, fact == MONITOR_UP ? 3 : 2);
    free(settings);
}

/* Symptoms: events, against the packets that the port carries and against its busy peers. */

struct term {
    enum monitor_counter counter;
    double weight;
    const char *name;
};

struct symptom {
    const char *name;
    double most;  /* the highest score that it can give */
    bool lasting; /* totals are evidence too */
    struct term terms[5];
};

/*
 * One lost packet shows at both ends. The weights put first the end that sent it, unless the other
 * has errors on its own link. A timeout may be either end's fault; a duplicate means that this
 * port's acknowledgement was lost.
 */
static const struct symptom symptoms[] = {
    {"loses packets that it sends",
     89,
     true,
     {{MONITOR_sequence_naks_received, 1, "sequence errors"},
      {MONITOR_timeouts, 0.3, "timeouts"},
      {MONITOR_duplicates, 0.9, "duplicate requests"},
      {MONITOR_retransmitted_packets, 1, "retransmissions"}}},
    {"misses packets sent to it",
     86,
     true,
     {{MONITOR_out_of_sequence, 0.3, "out-of-sequence packets"},
      {MONITOR_sequence_naks_sent, 0.3, "sequence NAKs sent"},
      {MONITOR_icrc_errors, 0.1, "ICRC errors"}}},
    {"errors on its link",
     92,
     true,
     {{MONITOR_symbol_errors, 2, "symbol errors"},
      {MONITOR_rx_errors, 2, "receive errors"},
      {MONITOR_link_recoveries, 100, "link recoveries"}}},
    {"drops packets",
     90,
     true,
     {{MONITOR_rx_discards, 1.5, "receive discards"},
      {MONITOR_tx_discards, 1.5, "transmit discards"},
      {MONITOR_faults_injected, 3, "injected faults"}}},
    {"its programs post receives late",
     58,
     false,
     {{MONITOR_rnr_naks_sent, 0.05, "RNR NAKs sent"},
      {MONITOR_no_receive_drops, 0.05, "drops for no receive"}}},
    {"congestion",
     55,
     false,
     {{MONITOR_cnps_received, 0.005, "CNPs received"}, {MONITOR_ecn_marks, 0.005, "ECN marks"}}},
};

/* A look at the ports of one source: at their rates, or at their totals. */
struct inquiry {
    struct monitor_snapshot *snapshot;
    enum monitor_source source;
    bool past;
    double timeouts; /* of all those ports */
    double least_packets, mean_packets;
    double *scratch; /* a value for each port */
};

static double raw_count(const struct inquiry *inquiry, const struct monitor_port *port, int counter)
{
    uint64_t total = port->row.total[counter];

    if (!inquiry->past)
        return port->row.rate[counter];
    return total == MONITOR_UNKNOWN ? NAN : (double)total;
}

/* 0 where it is unknown, or where a sharper counter tells of the same events. */
static double count_of(const struct inquiry *inquiry, const struct monitor_port *port, int counter)
{
    double value = fmax(raw_count(inquiry, port, counter), 0);

    if (counter == MONITOR_duplicates)
        return fmin(value, inquiry->timeouts - fmax(raw_count(inquiry, port, MONITOR_timeouts), 0));
    if (counter == MONITOR_retransmitted_packets)
        return isnan(raw_count(inquiry, port, MONITOR_sequence_naks_received)) ? value : 0;
    if (counter == MONITOR_out_of_sequence)
        return port->source == MONITOR_VERBENA ? 0 : value;
    return value;
}

static double packets_of(const struct inquiry *inquiry, const struct monitor_port *port)
{
    return fmax(
        count_of(inquiry, port, MONITOR_tx_packets) + count_of(inquiry, port, MONITOR_rx_packets),
        (count_of(inquiry, port, MONITOR_tx_bytes) + count_of(inquiry, port, MONITOR_rx_bytes)) /
            4200);
}

static double events_of(const struct inquiry *inquiry, const struct monitor_port *port,
                        const struct term *terms, bool weighted)
{
    double sum = 0;

    for (const struct term *term = terms; term->name; term++)
        sum += count_of(inquiry, port, term->counter) * (weighted ? term->weight : 1);
    return sum;
}

static int compare_doubles(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;

    return (a > b) - (a < b);
}

enum measure {
    PACKETS,
    EVENTS,
    EVENTS_PER_PACKET
};

/* The median over the ports that carry traffic; 0 if they are too few. */
static double usual_of(const struct inquiry *inquiry, const struct term *terms,
                       enum measure measure)
{
    size_t count = 0;

    monitor_each (struct monitor_port, port, &inquiry->snapshot->ports) {
        double packets = port->source == inquiry->source ? packets_of(inquiry, port) : 0;

        if (packets <= 0)
            continue;
        double value = measure == PACKETS ? packets : events_of(inquiry, port, terms, true);
        /* Of an outlined port's errors we know their sum, and of its congestion nothing. */
        if (measure != PACKETS && port->outlined && !monitor_is_in_outline(terms->counter)) {
            if (monitor_counters[terms->counter].kind != MONITOR_ERROR)
                continue;
            value = terms->weight * count_of(inquiry, port, MONITOR_errors);
        }
        inquiry->scratch[count++] = measure == EVENTS_PER_PACKET ? value / packets : value;
    }
    if (count < ENOUGH_PEERS)
        return 0;
    qsort(inquiry->scratch, count, sizeof(double), compare_doubles);
    return inquiry->scratch[(count - 1) / 2];
}

static char *describe(const struct inquiry *inquiry, const struct monitor_port *port,
                      const struct symptom *symptom, double usual_ratio)
{
    double packets = packets_of(inquiry, port),
           events = events_of(inquiry, port, symptom->terms, true);
    char text[512];
    const char *separator = ":";
    int length = snprintf(text, sizeof(text), "%s", symptom->name);

    for (const struct term *term = symptom->terms; term->name; term++) {
        double count = count_of(inquiry, port, term->counter);
        if (count <= 0)
            continue;
        length += snprintf(text + length, sizeof(text) - length, "%s %s %s%s", separator,
                           monitor_quantity(count, "").text, term->name, inquiry->past ? "" : "/s");
        separator = ",";
    }
    length +=
        snprintf(text + length, sizeof(text) - length, " in %s packets%s",
                 monitor_quantity(packets, "").text, inquiry->past ? " before it fell idle" : "/s");
    if (usual_ratio > 0 && packets > 0)
        snprintf(text + length, sizeof(text) - length, ", %s times its peers' share",
                 monitor_quantity(events / packets / usual_ratio, "").text);
    return monitor_format("%s", text);
}

static bool is_quiet(const struct monitor_port *port, double seconds)
{
    return packets_of(&(struct inquiry){0}, port) * seconds < QUIET_PACKETS;
}

static bool has_evidence(const struct inquiry *inquiry, const struct monitor_port *port,
                         const struct symptom *symptom)
{
    double seconds = inquiry->snapshot->seconds;
    double count = events_of(inquiry, port, symptom->terms, false);

    if (!inquiry->past)
        return count * seconds >= 3;
    return count >= 10 && is_quiet(port, seconds) && port->suspicion <= 100 * PAST_WEIGHT;
}

static double score_of(const struct inquiry *inquiry, const struct symptom *symptom, double events,
                       double packets)
{
    /* By its share alone, a busy culprit would rank below a victim that talks only to it. */
    double ratio = events / sqrt(packets * inquiry->mean_packets);
    /* Ten points for each factor of ten, levelling off so that worse always ranks higher. */
    double score = fmax(50 + 10 * log10(ratio / LEAST_RATIO), 36 + ratio);

    return fmin(score, symptom->most - 3 + fmin(score, 150) / 50) *
           (inquiry->past ? PAST_WEIGHT : 1);
}

static void judge_symptom(const struct inquiry *inquiry, const struct symptom *symptom)
{
    double usual = NAN, usual_ratio = NAN;

    monitor_each (struct monitor_port, port, &inquiry->snapshot->ports) {
        if (port->source != inquiry->source || !has_evidence(inquiry, port, symptom))
            continue;
        double events = events_of(inquiry, port, symptom->terms, true);
        double packets = fmax(packets_of(inquiry, port), inquiry->least_packets);
        if (events / packets < LEAST_RATIO && events < (inquiry->past ? 1000 : 10))
            continue;
        if (isnan(usual)) {
            usual = usual_of(inquiry, symptom->terms, EVENTS);
            usual_ratio = usual_of(inquiry, symptom->terms, EVENTS_PER_PACKET);
        }
        if (events / packets > OUTLIER * usual_ratio && events > 2 * usual)
            accuse(port, score_of(inquiry, symptom, events, packets),
                   describe(inquiry, port, symptom, usual_ratio));
    }
}

/* Flow control and failures, which count by the second, however little the port carries. */
static const struct stall {
    struct term terms[2];
    double least, full; /* the rates at which it starts to count, and scores most */
    double low, high;
    enum monitor_counter unless; /* a better counter of the same thing */
    const char *name;
} stalls[] = {
    {{{MONITOR_pause_microseconds_sent, 1e-4, "% of the time it pauses its link partner"}},
     5,
     100,
     70,
     98,
     MONITOR_COUNTERS,
     "pause storm"},
    {{{MONITOR_pause_microseconds_received, 1e-4, "% of the time it is paused"}},
     5,
     100,
     62,
     88,
     MONITOR_COUNTERS,
     "pause storm"},
    {{{MONITOR_pause_frames_sent, 1, " pause frames/s sent"}},
     500,
     1e5,
     66,
     90,
     MONITOR_pause_microseconds_sent,
     "pause storm"},
    {{{MONITOR_pause_frames_received, 1, " pause frames/s received"}},
     500,
     1e5,
     60,
     84,
     MONITOR_pause_microseconds_received,
     "pause storm"},
    {{{MONITOR_tx_wait_ticks, 1, " transmit wait ticks/s"}},
     1e4,
     1e8,
     50,
     80,
     MONITOR_pause_microseconds_received,
     "paused by flow control"},
    {{{MONITOR_link_downs, 60, " times a minute"}},
     1e-3,
     60,
     90,
     99,
     MONITOR_COUNTERS,
     "link goes down"},
    {{{MONITOR_retries_exceeded, 60, " times a minute"}},
     1e-3,
     600,
     55,
     70,
     MONITOR_COUNTERS,
     "QPs run out of retries"},
};

static void judge_stall(const struct inquiry *inquiry, const struct stall *stall)
{
    double usual = NAN;

    monitor_each (struct monitor_port, port, &inquiry->snapshot->ports) {
        double value = events_of(inquiry, port, stall->terms, true);

        if (port->source != inquiry->source || value < stall->least ||
            (stall->unless != MONITOR_COUNTERS && port->row.rate[stall->unless] > 0))
            continue;
        /* A failure is never usual. */
        if (isnan(usual))
            usual = monitor_counters[stall->terms->counter].kind == MONITOR_ERROR
                        ? 0
                        : usual_of(inquiry, stall->terms, EVENTS);
        if (value <= OUTLIER * usual)
            continue;
        double share = fmin(log(value / stall->least) / log(stall->full / stall->least), 1);
        char peers[48] = "";
        if (usual > 0)
            snprintf(peers, sizeof(peers), " (its peers: %s)", monitor_quantity(usual, "").text);
        accuse(port, stall->low + share * (stall->high - stall->low),
               monitor_format("%s: %s%s%s", stall->name, monitor_quantity(value, "").text,
                              stall->terms->name, peers));
    }
}

static void inquire(struct inquiry *inquiry)
{
    double packets = 0, busy = 0;

    inquiry->timeouts = 0;
    monitor_each (struct monitor_port, port, &inquiry->snapshot->ports) {
        if (port->source != inquiry->source)
            continue;
        inquiry->timeouts += count_of(inquiry, port, MONITOR_timeouts);
        packets += packets_of(inquiry, port);
        busy += packets_of(inquiry, port) > 0;
    }
    /* A few errors on a port that carries next to nothing are not a large share. */
    inquiry->least_packets = fmax(usual_of(inquiry, NULL, PACKETS) / 10, 100);
    inquiry->mean_packets = fmax(packets / fmax(busy, 1), inquiry->least_packets);
    for (size_t i = 0; !inquiry->past && i < UTIL_COUNT(stalls); i++)
        judge_stall(inquiry, &stalls[i]);
    for (size_t i = 0; i < UTIL_COUNT(symptoms); i++)
        if (!inquiry->past || symptoms[i].lasting)
            judge_symptom(inquiry, &symptoms[i]);
}

void monitor_suspects_find(struct monitor_snapshot *snapshot)
{
    struct inquiry inquiry = {.snapshot = snapshot,
                              .scratch =
                                  monitor_resize(NULL, snapshot->ports.count, sizeof(double))};

    for (int past = 0; snapshot->seconds && past <= 1; past++) {
        inquiry.past = past;
        for (inquiry.source = MONITOR_ADAPTER; inquiry.source <= MONITOR_SFLOW; inquiry.source++)
            inquire(&inquiry);
    }
    free(inquiry.scratch);
    judge_setting(snapshot, MONITOR_UP);
    judge_setting(snapshot, MONITOR_LINK_RATE);
    judge_setting(snapshot, MONITOR_MTU);
    judge_setting(snapshot, MONITOR_PCIE_LANES);
}
