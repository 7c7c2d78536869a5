/* What a port's counters show: bad in itself, or far more than on its peers. */
#include <stdlib.h>
#include <string.h>

#include "monitor/model/judge.h"
#include "monitor/views/table.h"

#define OUTLIER 5 /* times the peers' median */
#define QUIET_PACKETS                                                                        \
    2000              /* on Verbena, an interval with fewer says little, so the totals speak \
                       */
#define LEAST_PAST 10 /* events in a total */
#define FEW_PEERS 8   /* ports whose usual duplicates may be due to one sender */
#define FULL_PACKET 4200

enum measure {
    EVENTS,     /* a second */
    TIME,       /* percent of the time */
    BIT_ERRORS, /* for each bit of the link's rate */
    A_MINUTE,
};

struct term {
    enum monitor_counter counter;
    const char *name;
    const char *one; /* the singular, for what is measured by the minute */
};

/* A limit of 0 does not apply. The terms may count the same events, so the largest is judged. */
struct symptom {
    enum monitor_fault fault;
    const char *name;
    enum measure measure;
    double low, high;            /* its scores: causes lie above their effects */
    double events;               /* fewer in the interval are chance */
    double bad;                  /* a value that is bad in itself */
    double bad_share;            /* the same, for each packet */
    double odd;                  /* a value that is bad on an outlier */
    enum monitor_counter unless; /* a better counter of the same thing; 0 for none */
    struct term terms[6];
};

#define TERM(counter, name)           \
    {                                 \
        MONITOR_##counter, name, NULL \
    }
#define RARE(counter, one, name)     \
    {                                \
        MONITOR_##counter, name, one \
    }
#define FAULT(fault_, name_, low_, high_) \
    .fault = MONITOR_FAULT_##fault_, .name = (name_), .low = (low_), .high = (high_)
#define ANY 1e-9

static const struct symptom symptoms[] = {
    {FAULT(FLAPS, "link goes down", 90, 99), .measure = A_MINUTE, .bad = ANY,
     .terms = {RARE(link_downs, "flap", "flaps")}},
    {FAULT(DAMAGE, "errors on its link", 80, 96), .events = 3, .bad = 1, .bad_share = 1e-5,
     .terms = {TERM(fcs_errors, "FCS errors"), TERM(symbol_errors, "symbol errors"),
               TERM(fec_uncorrectable_blocks, "uncorrectable FEC blocks"),
               TERM(rx_errors, "receive errors")}},
    {FAULT(RETRAINS, "unstable link", 80, 92), .measure = A_MINUTE, .bad = ANY,
     .terms = {RARE(link_recoveries, "link recovery", "link recoveries"),
               RARE(link_integrity_errors, "link integrity error", "link integrity errors")}},
    {FAULT(UPSTREAM_DAMAGE, "receives damaged packets", 70, 80), .events = 3, .bad = 1,
     .bad_share = 1e-5,
     .terms = {TERM(icrc_errors, "ICRC errors"),
               TERM(remote_physical_errors, "packets marked bad")}},
    {FAULT(WEAK_SIGNAL, "weak signal", 40, 60), .measure = BIT_ERRORS, .bad = 1e-5,
     .terms = {TERM(fec_corrected_bits, "of its bits need FEC")}},
    {FAULT(DISCARDS, "drops packets", 76, 92), .events = 3, .bad_share = 1e-5, .odd = 20,
     .terms = {TERM(rx_discards, "receive discards"), TERM(tx_discards, "transmit discards"),
               TERM(faults_injected, "injected faults")}},
    {FAULT(OVERRUNS, "its receive buffer overruns", 76, 90), .measure = A_MINUTE, .bad = ANY,
     .terms = {RARE(buffer_overruns, "overrun", "overruns")}},
    {FAULT(PAUSES, "pause storm", 78, 99), .measure = TIME, .bad = 20, .odd = 5,
     .terms = {TERM(pause_microseconds_sent, "it pauses its link partner")}},
    {FAULT(PAUSES, "pause storm", 76, 95), .bad = 1e4, .odd = 1000,
     .unless = MONITOR_pause_microseconds_sent,
     .terms = {TERM(pause_frames_sent, "sent pause frames")}},
    {FAULT(PAUSE_TIMEOUT, "pause storm", 85, 95), .measure = A_MINUTE, .bad = ANY,
     .terms = {RARE(pause_storms, "stall of the adapter", "stalls of the adapter")}},
    {FAULT(PAUSED, "held up by pause", 45, 70), .measure = TIME, .bad = 20, .odd = 5,
     .terms = {TERM(pause_microseconds_received, "it is paused")}},
    {FAULT(PAUSED, "held up by pause", 45, 68), .bad = 1e4, .odd = 1000,
     .unless = MONITOR_pause_microseconds_received,
     .terms = {TERM(pause_frames_received, "received pause frames")}},
    {FAULT(PAUSED, "paused by flow control", 45, 68), .bad = 1e8, .odd = 1e6,
     .unless = MONITOR_pause_microseconds_received,
     .terms = {TERM(tx_wait_ticks, "transmit wait ticks")}},
    {FAULT(PCIE_STALLS, "PCIe stalls", 75, 88), .measure = A_MINUTE, .bad = 12,
     .terms = {RARE(pcie_stalled_seconds, "stalled second", "stalled seconds")}},
    {FAULT(PCIE_ERRORS, "errors on its PCIe link", 70, 84), .events = 3, .bad = 1,
     .terms = {TERM(pcie_errors, "recoveries")}},
    {FAULT(LOSES, "loses packets that it sends", 40, 74), .events = 3, .bad_share = 1e-4,
     .odd = 100,
     .terms = {TERM(sequence_naks_received, "sequence errors"), TERM(timeouts, "timeouts"),
               TERM(adaptive_timeouts, "adaptive timeouts"),
               TERM(retransmitted_packets, "retransmissions")}},
    {FAULT(MISSES, "misses packets sent to it", 40, 74), .events = 3, .bad_share = 1e-4, .odd = 100,
     .terms = {TERM(sequence_naks_sent, "sequence NAKs sent"),
               TERM(out_of_sequence, "out-of-sequence packets")}},
    {FAULT(LATE_ACKS, "slow ACKs", 40, 46), .events = 5, .bad = 5,
     .terms = {TERM(timeouts, "timeouts")}},
    {FAULT(EARLY_RESENDS, "slow ACKs make it send twice", 40, 46), .events = 3, .bad_share = 1e-4,
     .odd = 100,
     .terms = {TERM(adaptive_timeouts, "adaptive timeouts"),
               TERM(retransmitted_packets, "retransmissions")}},
    {FAULT(REFUSALS, "its requests are refused", 40, 48), .events = 3, .bad = 1,
     .terms = {TERM(naks_received, "fatal NAKs")}},
    {FAULT(RETRIES, "QPs run out of retries", 42, 56), .measure = A_MINUTE, .bad = ANY,
     .terms = {RARE(retries_exceeded, "failure", "failures")}},
    {FAULT(LATE_RECEIVES, "its programs post receives late", 45, 55), .events = 3,
     .bad_share = 1e-2, .odd = 200,
     .terms = {TERM(rnr_naks_sent, "RNR NAKs sent"),
               TERM(no_receive_drops, "out-of-buffer drops")}},
    {FAULT(ERRORS, "has errors, which --hosts names", 36, 40), .events = 3, .bad_share = 1e-4,
     .odd = 200, .terms = {TERM(errors, "errors")}},
};

/* A timeout stalls its QP for a long time, so a few of them are bad however busy the port is. */
#define BAD_TIMEOUTS 2

/* The ports of one source, to be compared by their rates or by their totals. */
struct sample {
    struct monitor_judge *judge;
    bool past;
    struct monitor_port **ports;
    size_t count;
    double *scratch; /* a value for each port */
    double usual_packets;
    bool timeouts_are_loss, resends_are_loss;
};

static double raw_count(const struct sample *sample, const struct monitor_port *port, int counter)
{
    uint64_t total = port->row.total[counter];

    if (!sample->past)
        return port->row.rate[counter];
    return total == MONITOR_UNKNOWN ? NAN : (double)total;
}

/* 0 where it is unknown, or no sign of this symptom. */
static double count_of(const struct sample *sample, const struct monitor_port *port,
                       const struct symptom *symptom, int counter)
{
    double value = raw_count(sample, port, counter);
    bool of_loss = symptom->fault == MONITOR_FAULT_LOSES;

    if (!(value > 0))
        return 0;
    switch (counter) {
    case MONITOR_timeouts:
        return sample->timeouts_are_loss == of_loss ? value : 0;
    case MONITOR_adaptive_timeouts:
        return sample->resends_are_loss == of_loss ? value : 0;
    case MONITOR_retransmitted_packets: /* one loss resends many, so NAKs are the better count */
        return sample->resends_are_loss == of_loss && port->source != MONITOR_VERBENA &&
                       !(raw_count(sample, port, MONITOR_sequence_naks_received) * 1000 > value)
                   ? value
                   : 0;
    case MONITOR_out_of_sequence:
        return port->source == MONITOR_VERBENA ||
                       raw_count(sample, port, MONITOR_sequence_naks_sent) > 0
                   ? 0
                   : value;
    case MONITOR_tx_discards: /* a port that is down discards what it is given */
        return port->fact[MONITOR_UP] == 0 ? 0 : value;
    case MONITOR_errors:
        return port->outlined ? value : 0;
    default:
        return value;
    }
}

static double scale_of(const struct monitor_port *port, enum measure measure)
{
    switch (measure) {
    case TIME: /* a bond's counter is the sum of its legs' */
        return 1e-4 / fmax(port->fact[MONITOR_BOND_LEGS_UP], 1);
    case BIT_ERRORS:
        return port->fact[MONITOR_LINK_RATE] > 0 ? 1 / (8 * port->fact[MONITOR_LINK_RATE]) : 0;
    case A_MINUTE:
        return 60;
    default:
        return 1;
    }
}

static double value_of(const struct sample *sample, const struct monitor_port *port,
                       const struct symptom *symptom)
{
    double most = 0;

    for (const struct term *term = symptom->terms; term->name; term++)
        most = fmax(most, count_of(sample, port, symptom, term->counter));
    if (!most || (symptom->unless && port->row.rate[symptom->unless] > 0))
        return 0;
    return most * scale_of(port, symptom->measure);
}

static double packets_of(const struct sample *sample, const struct monitor_port *port)
{
    return sample->past ? fmax(raw_count(sample, port, MONITOR_tx_packets),
                               raw_count(sample, port, MONITOR_rx_packets))
                        : monitor_packet_rate(&port->row);
}

/* A few events on a port that carries next to nothing, or an unknown amount, are no large share. */
static double base_of(const struct sample *sample, const struct monitor_port *port)
{
    double packets = packets_of(sample, port);
    double capacity = fmax(port->fact[MONITOR_LINK_RATE], 0) / FULL_PACKET;

    if (isnan(packets))
        return fmax(fmax(sample->usual_packets, capacity / 2), 100);
    return fmax(fmax(packets, 100), fmax(sample->usual_packets / 10, capacity / 100));
}

/* The median over the ports that carry traffic, or may: of a symptom, or else of their packets. */
static double usual_of(const struct sample *sample, const struct symptom *symptom)
{
    size_t count = 0;

    for (size_t i = 0; i < sample->count; i++) {
        const struct monitor_port *port = sample->ports[i];
        double packets = packets_of(sample, port);

        if (!symptom && packets > 0)
            sample->scratch[count++] = packets;
        if (!symptom || packets <= sample->usual_packets / 1000 || port->fact[MONITOR_UP] == 0)
            continue;
        double value = value_of(sample, port, symptom);
        /* Of an outlined port's errors only the sum is known. */
        if (port->outlined && symptom->bad_share)
            value = fmax(value, port->row.rate[MONITOR_errors]);
        sample->scratch[count++] = value;
    }
    return monitor_median(sample->scratch, count);
}

/* Rare events are counted: as a rate, one in a short interval would look like many. */
static int write_count(char *at, size_t room, const char *separator, double rate, double seconds,
                       const struct term *term)
{
    double count = fmax(round(rate * seconds), 1);

    return snprintf(at, room, "%s %.0f %s in %.0f s", separator, count,
                    count == 1 ? term->one : term->name, fmax(seconds, 1));
}

static char *describe(const struct sample *sample, const struct monitor_port *port,
                      const struct symptom *symptom, double usual)
{
    double scale = scale_of(port, symptom->measure), packets = packets_of(sample, port);
    double seconds = sample->judge->snapshot->seconds;
    const char *each = sample->past ? "" : "/s";
    const char *separator = ":";
    char text[512];
    int length = snprintf(text, sizeof(text), "%s", symptom->name);

    for (const struct term *term = symptom->terms; term->name; term++) {
        char *at = text + length;
        size_t room = sizeof(text) - length;
        double value = raw_count(sample, port, term->counter) * scale;

        if (!(value > 0))
            continue;
        if (symptom->measure == TIME)
            length += snprintf(at, room, ": %.0f%% of the time %s", fmin(value, 100), term->name);
        else if (symptom->measure == A_MINUTE)
            length += write_count(at, room, separator, value / scale, seconds, term);
        else if (symptom->measure == BIT_ERRORS)
            length += snprintf(at, room, ": %.1e %s", value, term->name);
        else
            length += snprintf(at, room, "%s %s %s%s", separator, monitor_quantity(value, "").text,
                               term->name, each);
        separator = ",";
    }
    if (symptom->measure == TIME && port->fact[MONITOR_BOND_LEGS_UP] > 1)
        length += snprintf(text + length, sizeof(text) - length, ", as the mean of its legs");
    if (symptom->bad_share && packets > 0)
        length += snprintf(text + length, sizeof(text) - length, " in %s packets%s",
                           monitor_quantity(packets, "").text, sample->past ? " so far" : "/s");
    if (usual > 0 && value_of(sample, port, symptom) > OUTLIER * usual)
        snprintf(text + length, sizeof(text) - length, " (its peers: %s)",
                 monitor_quantity(usual, "").text);
    return monitor_format("%s", text);
}

/* Rises from the symptom's low score towards its high one, so that worse always ranks higher. */
static double score_of(const struct sample *sample, const struct symptom *symptom, double value)
{
    /* By its own share, a busy culprit would rank below a victim that talks only to it. */
    double unit = symptom->bad_share ? symptom->bad_share * fmax(sample->usual_packets, 100)
                  : symptom->odd     ? symptom->odd
                                     : fmax(symptom->bad, symptom->measure == A_MINUTE);
    double decades = log10(1 + value / unit);

    return (symptom->low + (symptom->high - symptom->low) * decades / (decades + 1)) *
           (sample->past ? MONITOR_PAST_WEIGHT : 1);
}

static bool is_bad(const struct sample *sample, const struct monitor_port *port,
                   const struct symptom *symptom, double value)
{
    double timeouts = count_of(sample, port, symptom, MONITOR_timeouts);

    if (symptom->bad_share && value >= symptom->bad_share * base_of(sample, port))
        return true;
    if (sample->past)
        return false;
    return (symptom->bad && value >= symptom->bad) ||
           (symptom->fault == MONITOR_FAULT_LOSES && timeouts >= BAD_TIMEOUTS);
}

static bool has_evidence(const struct sample *sample, const struct monitor_port *port,
                         const struct symptom *symptom, double value)
{
    double seconds = sample->judge->snapshot->seconds;

    if (!sample->past)
        return value > 0 && value * seconds >= symptom->events;
    /* A run that ended before its port's second scrape has totals, but no rate. */
    double packets = monitor_packet_rate(&port->row);
    return value >= LEAST_PAST && symptom->bad_share &&
           symptom->fault != MONITOR_FAULT_LATE_RECEIVES &&
           (isnan(packets) ? !(port->fact[MONITOR_PROCESS_COUNT] > 0)
                           : packets * seconds < QUIET_PACKETS);
}

static void judge_symptom(const struct sample *sample, const struct symptom *symptom)
{
    double usual = NAN;

    for (size_t i = 0; i < sample->count; i++) {
        struct monitor_port *port = sample->ports[i];
        double value = value_of(sample, port, symptom);

        if (!has_evidence(sample, port, symptom, value))
            continue;
        bool bad = is_bad(sample, port, symptom, value);
        if (!bad && (sample->past || !symptom->odd || value < symptom->odd))
            continue;
        if (isnan(usual))
            usual = symptom->odd ? usual_of(sample, symptom) : 0;
        if (bad || value > OUTLIER * usual)
            monitor_report(
                sample->judge, port, sample->past ? MONITOR_FAULT_SINGLE : symptom->fault,
                score_of(sample, symptom, value), value, describe(sample, port, symptom, usual));
    }
}

static double sum_from(const struct monitor_judge *judge, size_t first, size_t end)
{
    double sum = 0;

    for (size_t i = first; i < end; i++)
        sum += judge->findings[i].size;
    return sum;
}

/*
 * A lost packet shows at both ends, which count it differently. With the receivers' counts scaled
 * to the senders', the end that has the larger part of all loss comes first; of two, the sender.
 */
static void judge_receivers(const struct sample *sample, const struct symptom *symptom,
                            size_t senders)
{
    struct monitor_judge *judge = sample->judge;
    size_t receivers = judge->finding_count;

    judge_symptom(sample, symptom);
    double sent = sum_from(judge, senders, receivers);
    double missed = sum_from(judge, receivers, judge->finding_count);
    for (size_t i = receivers; sent > 0 && i < judge->finding_count; i++)
        judge->findings[i].score =
            score_of(sample, symptom, judge->findings[i].size * 0.95 * fmin(sent / missed, 2));
}

/* A counter's sum over all ports, and the part of it that stands out from their noise. */
struct amount {
    double all, odd;
};

static struct amount amount_of(const struct sample *sample, int counter, int twin)
{
    struct amount amount = {0};
    size_t count = 0;

    for (size_t i = 0; i < sample->count; i++) {
        const struct monitor_port *port = sample->ports[i];
        double value = fmax(raw_count(sample, port, counter), raw_count(sample, port, twin));

        if (value > 0 || packets_of(sample, port) > 0)
            sample->scratch[count++] = fmax(value, 0);
    }
    double usual = monitor_median(sample->scratch, count);
    for (size_t i = 0; i < count; i++) {
        amount.all += sample->scratch[i];
        amount.odd += fmax(sample->scratch[i] - OUTLIER * usual, 0);
    }
    return amount;
}

/*
 * What is resent though nothing was lost arrives twice, so duplicates acquit. But the sum of a
 * large cluster's noise must not acquit one port.
 */
static bool is_loss(struct amount resends, struct amount duplicates, size_t ports)
{
    return duplicates.all < resends.all / 2 ||
           (duplicates.odd + duplicates.all * fmin(FEW_PEERS / (double)ports, 1) < resends.odd / 2);
}

static void weigh_duplicates(struct sample *sample)
{
    struct amount duplicates = amount_of(sample, MONITOR_duplicates, MONITOR_duplicates);

    sample->timeouts_are_loss =
        is_loss(amount_of(sample, MONITOR_timeouts, MONITOR_timeouts), duplicates, sample->count);
    sample->resends_are_loss =
        is_loss(amount_of(sample, MONITOR_retransmitted_packets, MONITOR_adaptive_timeouts),
                duplicates, sample->count);
}

static void judge_source(struct monitor_judge *judge, enum monitor_source source, bool past)
{
    struct sample sample = {
        .judge = judge,
        .past = past,
        .ports = util_resize(NULL, judge->port_count, sizeof(*sample.ports)),
        .scratch = util_resize(NULL, judge->port_count, sizeof(double)),
    };
    size_t previous = 0;

    for (size_t i = 0; i < judge->port_count; i++)
        if (judge->ports[i]->source == source)
            sample.ports[sample.count++] = judge->ports[i];
    sample.usual_packets = usual_of(&sample, NULL);
    if (sample.count)
        weigh_duplicates(&sample);
    for (const struct symptom *symptom = symptoms; symptom < symptoms + UTIL_COUNT(symptoms);
         symptom++) {
        size_t first = judge->finding_count;

        if (symptom->fault == MONITOR_FAULT_MISSES) /* follows the senders' symptom */
            judge_receivers(&sample, symptom, previous);
        else
            judge_symptom(&sample, symptom);
        previous = first;
    }
    monitor_judge_pairs(judge, source, past, sample.timeouts_are_loss);
    free(sample.ports);
    free(sample.scratch);
}

void monitor_judge_symptoms(struct monitor_judge *judge)
{
    judge_source(judge, MONITOR_ADAPTER, false);
    judge_source(judge, MONITOR_SFLOW, false);

    /* An adapter's totals may be years old, but Verbena's are those of its runs. */
    size_t count = judge->finding_count;
    judge_source(judge, MONITOR_VERBENA, false);
    if (judge->finding_count == count)
        judge_source(judge, MONITOR_VERBENA, true);
}
