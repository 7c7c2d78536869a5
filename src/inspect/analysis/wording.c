#include "inspect/analysis/wording.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "common/util/clock.h"
#include "common/util/endpoint.h"
#include "common/util/units.h"

static UTIL_PRINTF(2, 3) void append(struct inspect_phrase *phrase, const char *format, ...)
{
    size_t used = strlen(phrase->text);
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(phrase->text + used, sizeof(phrase->text) - used, format, arguments);
    va_end(arguments);
}

const char *inspect_severity_name(enum inspect_severity severity)
{
    static const char *const names[] = {"info", "warning", "error"};

    return names[severity];
}

static struct inspect_phrase phrase_of(struct util_quantity quantity)
{
    struct inspect_phrase phrase = {0};

    append(&phrase, "%s", quantity.text);
    return phrase;
}

struct inspect_phrase inspect_duration_text(uint64_t nanoseconds)
{
    return phrase_of(util_duration_text(nanoseconds));
}

struct inspect_phrase inspect_size_text(uint64_t bytes)
{
    return phrase_of(util_size_text((double)bytes));
}

struct inspect_phrase inspect_rate_text(double bits_per_second)
{
    static const char *const units[] = {" bit/s", " kbit/s", " Mbit/s", " Gbit/s", " Tbit/s"};

    return phrase_of(util_scaled_text(bits_per_second, 1000, units, UTIL_COUNT(units)));
}

struct inspect_phrase inspect_date_text(uint64_t time)
{
    time_t seconds = (time_t)(time / UTIL_SECOND);
    struct inspect_phrase phrase = {0};
    struct tm parts = {0};

    localtime_r(&seconds, &parts);
    strftime(phrase.text, sizeof(phrase.text), "%Y-%m-%d %H:%M:%S", &parts);
    append(&phrase, ".%06" PRIu64 " %s", time % UTIL_SECOND / UTIL_US,
           parts.tm_zone ? parts.tm_zone : "");
    return phrase;
}

struct inspect_phrase inspect_count_text(uint64_t count, const char *one, const char *many)
{
    struct inspect_phrase phrase = {0};

    append(&phrase, "%" PRIu64 " %s", count, count == 1 ? one : many);
    return phrase;
}

bool inspect_flow_source(const struct inspect_flow *flow, uint32_t *source)
{
    *source = flow->peer ? flow->peer->destination : flow->source;
    return flow->pairing != INSPECT_UNPAIRED;
}

static struct inspect_phrase end_text(const struct inspect_flow *flow, const struct in6_addr *host,
                                      bool known, uint32_t number)
{
    struct inspect_phrase phrase = {0};

    if (flow->protocol == VERBENA_PROTOCOL_TCP)
        append(&phrase, "%s", util_endpoint_text(host, (uint16_t)number).text);
    else if (known)
        append(&phrase, "%s QP 0x%06x", inspect_host_text(host).text, number);
    else
        append(&phrase, "%s QP unknown", inspect_host_text(host).text);
    return phrase;
}

struct inspect_phrase inspect_sender_text(const struct inspect_flow *flow)
{
    uint32_t source;
    bool known = inspect_flow_source(flow, &source);

    return end_text(flow, &flow->path->source, known, source);
}

struct inspect_phrase inspect_receiver_text(const struct inspect_flow *flow)
{
    return end_text(flow, &flow->path->destination, true, flow->destination);
}

const char *inspect_service_name(const struct inspect_flow *flow)
{
    static const char *const names[8] = {"RC", "UC", "RD", "UD", NULL, "XRC"};

    if (flow->protocol == VERBENA_PROTOCOL_TCP)
        return "RC";
    if (!flow->has_service && flow->peer)
        flow = flow->peer;
    return flow->has_service ? names[flow->service >> 5] : NULL;
}

struct inspect_phrase inspect_kind_text(const struct inspect_flow *flow)
{
    static const char *const protocols[] = {[VERBENA_PROTOCOL_ROCEV2] = "RoCEv2",
                                            [VERBENA_PROTOCOL_ROCEV1] = "RoCEv1",
                                            [VERBENA_PROTOCOL_IB] = "InfiniBand",
                                            [VERBENA_PROTOCOL_TCP] = "iWARP"};
    const char *upper = inspect_upper_name(flow->upper ?: flow->peer ? flow->peer->upper : 0);
    struct inspect_phrase phrase = {0};

    append(&phrase, "%s", protocols[flow->protocol]);
    if (flow->protocol != VERBENA_PROTOCOL_TCP && inspect_service_name(flow))
        append(&phrase, " %s", inspect_service_name(flow));
    if (upper)
        append(&phrase, ", %s", upper);
    return phrase;
}

static struct inspect_phrase list_counts(const uint64_t *counts, const char *const names[][2],
                                         size_t count)
{
    struct inspect_phrase phrase = {0};

    for (size_t i = 0; i < count; i++)
        if (counts[i] && names[i][0])
            append(&phrase, "%s%" PRIu64 " %s", phrase.text[0] ? ", " : "", counts[i],
                   names[i][counts[i] > 1]);
    return phrase;
}

struct inspect_phrase inspect_operations_text(const struct inspect_flow *flow)
{
    static const char *const names[INSPECT_OPERATIONS][2] = {{"send", "sends"},
                                                             {"write", "writes"},
                                                             {"read", "reads"},
                                                             {"atomic", "atomics"},
                                                             {"flush", "flushes"}};

    return list_counts(flow->operations, names, INSPECT_OPERATIONS);
}

struct inspect_phrase inspect_trouble_text(const uint64_t counts[INSPECT_COUNTS])
{
    static const char *const names[INSPECT_COUNTS][2] = {
        [INSPECT_RETRANSMITTED] = {"retransmitted", "retransmitted"},
        [INSPECT_NAKS] = {"NAK", "NAKs"},
        [INSPECT_RNR_NAKS] = {"RNR NAK", "RNR NAKs"},
        [INSPECT_TIMEOUTS] = {"timeout", "timeouts"},
        [INSPECT_CNPS] = {"CNP", "CNPs"},
        [INSPECT_CE_MARKS] = {"CE mark", "CE marks"},
        [INSPECT_ICRC_ERRORS] = {"bad CRC", "bad CRCs"},
        [INSPECT_CAPTURE_DUPLICATES] = {"doubled", "doubled"},
        [INSPECT_UNCAPTURED] = {"uncaptured", "uncaptured"},
        [INSPECT_REORDERED] = {"out of order", "out of order"},
    };

    return list_counts(counts, names, INSPECT_COUNTS);
}

struct inspect_phrase inspect_hop_events_text(const struct inspect_hop *hop)
{
    static const char *const names[][2] = {
        {"lost", "lost"}, {"marked", "marked"}, {"rewritten", "rewritten"}, {"damaged", "damaged"}};

    return list_counts((uint64_t[]){hop->lost, hop->marked, hop->rewritten, hop->damaged}, names,
                       UTIL_COUNT(names));
}

int64_t inspect_clock_offset(const struct inspect_tap_clock *clock)
{
    return (int64_t)(clock->first_time - inspect_clock_align(clock, clock->first_time));
}

double inspect_clock_drift(const struct inspect_tap_clock *clock)
{
    int64_t at_end = (int64_t)(clock->last_time - inspect_clock_align(clock, clock->last_time));
    uint64_t span = clock->last_time - clock->first_time;

    return span ? ((double)at_end - (double)inspect_clock_offset(clock)) / (double)span : 0;
}

struct inspect_phrase inspect_clock_text(const struct inspect_tap_clock *clock)
{
    int64_t offset = inspect_clock_offset(clock);
    double ppm = 1e6 * inspect_clock_drift(clock);
    struct inspect_phrase phrase = {0};

    if (!clock->parent) {
        append(&phrase, "%s",
               clock->alignment == INSPECT_CLOCK_REFERENCE
                   ? "the reference"
                   : "not aligned: it shares no packet with the reference");
        return phrase;
    }
    if (offset)
        append(&phrase, "%s %s", inspect_duration_text((uint64_t)llabs(offset)).text,
               offset > 0 ? "ahead" : "behind");
    else
        append(&phrase, "agrees");
    if (clock->alignment == INSPECT_CLOCK_TWO_WAY)
        append(&phrase, ", to within %s", inspect_duration_text(clock->error).text);
    else
        append(&phrase, ", judged by one direction only");
    if (ppm >= 0.05 || ppm <= -0.05)
        append(&phrase, ", drifting by %+.1f ppm", ppm);
    return phrase;
}

bool inspect_hop_is_timed(const struct inspect_analysis *analysis, const struct inspect_hop *hop)
{
    const struct inspect_tap_clock *a = analysis->taps->taps[hop->from].clock;
    const struct inspect_tap_clock *b = analysis->taps->taps[hop->to].clock;

    return a == b ||
           (a->alignment != INSPECT_CLOCK_ONE_WAY && b->alignment != INSPECT_CLOCK_ONE_WAY);
}

static const char *const pairings[][2] = {
    [INSPECT_UNPAIRED] = {NULL, "not paired"},
    [INSPECT_BY_HANDSHAKE] = {"handshake", "paired by the CM handshake"},
    [INSPECT_BY_SEQUENCE] = {"sequence", "paired by PSNs"},
    [INSPECT_BY_SOURCE_PORT] = {"source-port", "paired by the UDP source port"},
    [INSPECT_BY_ELIMINATION] = {"elimination", "paired as the only QPs between these hosts"},
    [INSPECT_BY_HEADERS] = {"headers", "both ends named in the headers"},
};

const char *inspect_pairing_key(enum inspect_pairing pairing)
{
    return pairings[pairing][0];
}

const char *inspect_pairing_text(enum inspect_pairing pairing)
{
    return pairings[pairing][1];
}

uint64_t inspect_connection_start(const struct inspect_flow *flow)
{
    const struct inspect_flow *peer = flow->peer && flow->peer->first_frame ? flow->peer : flow;

    return flow->first_frame ? UTIL_MIN(flow->first_time, peer->first_time) : peer->first_time;
}

uint64_t inspect_connection_duration(const struct inspect_flow *flow)
{
    uint64_t end = UTIL_MAX(flow->last_time, flow->peer ? flow->peer->last_time : 0);

    return end - inspect_connection_start(flow);
}

double inspect_goodput(const struct inspect_flow *flow)
{
    uint64_t duration = inspect_connection_duration(flow);

    if (!duration || flow->sampled)
        return -1;

    uint64_t bytes = flow->counts[INSPECT_PAYLOAD_BYTES] + flow->uncaptured_bytes;

    /* A segment whose header was captured counts whole, though a gap may hold part of it. */
    if (flow->protocol == VERBENA_PROTOCOL_TCP && flow->uncaptured_bytes)
        bytes = UTIL_MIN(bytes, flow->stream_bytes);
    bytes -= UTIL_MIN(bytes, flow->unacknowledged_bytes);
    return 8e9 * (double)UTIL_MAX(bytes, flow->read_bytes) / (double)duration;
}
