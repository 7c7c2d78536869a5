/* The report for a terminal. */
#include <inttypes.h>

#include "inspect/report/report.h"

enum {
    FINDINGS_SHOWN = 100,
    CONNECTIONS_SHOWN = 40,
    HOPS_SHOWN = 40,
    WIDTH = 100,
    INDENT = 6,
};

static bool same_host(const struct inspect_finding *a, const struct inspect_finding *b)
{
    return a->host == b->host ||
           (a->host && b->host && !memcmp(a->host, b->host, sizeof(*a->host)));
}

struct inspect_list inspect_findings_by_host(const struct inspect_analysis *analysis, size_t limit)
{
    size_t count = UTIL_MIN(analysis->findings.count, limit);
    struct inspect_list grouped = {0};
    void **all = analysis->findings.items;

    for (size_t i = 0; i < count; i++) {
        size_t first = 0;

        while (!same_host(all[first], all[i]))
            first++;
        for (size_t k = i; first == i && k < count; k++)
            if (same_host(all[k], all[i]))
                inspect_list_add(&grouped, all[k]);
    }
    return grouped;
}

bool inspect_starts_host(const struct inspect_list *findings, size_t index)
{
    return !index || !same_host(findings->items[index], findings->items[index - 1]);
}

static void write_wrapped(struct inspect_out *out, const char *text)
{
    while (*text) {
        size_t length = strlen(text);

        if (length > WIDTH - INDENT) {
            const char *blank = memrchr(text, ' ', WIDTH - INDENT + 1);

            length = blank ? (size_t)(blank - text) : WIDTH - INDENT;
        }
        inspect_out_format(out, "%*s%.*s\n", INDENT, "", (int)length, text);
        text += length + strspn(text + length, " ");
    }
}

static void write_findings(struct inspect_out *out, const struct inspect_analysis *analysis)
{
    struct inspect_list shown = inspect_findings_by_host(analysis, FINDINGS_SHOWN);

    inspect_out_text(out, shown.count ? "\nFindings, by host, worst first\n" : "\nNo findings.\n");
    for (size_t i = 0; i < shown.count; i++) {
        const struct inspect_finding *finding = shown.items[i];
        struct inspect_sentences sentences = inspect_finding_text(analysis, finding);

        if (inspect_starts_host(&shown, i))
            inspect_out_format(out, "\n  %s\n",
                               finding->host ? inspect_host_text(finding->host).text
                                             : "The capture");
        inspect_out_format(out, "    %s: %s\n", inspect_severity_name(finding->severity),
                           inspect_finding_key(finding->id));
        write_wrapped(out, sentences.what);
        write_wrapped(out, sentences.cause);
    }
    if (shown.count < analysis->findings.count)
        inspect_out_format(out, "\n  %zu lesser findings are left out; --json has them all.\n",
                           analysis->findings.count - shown.count);
    free(shown.items);
}

static void write_percentiles(struct inspect_out *out, const char *label,
                              const struct inspect_histogram *histogram,
                              struct inspect_phrase (*text)(uint64_t))
{
    if (!histogram->total)
        return;

    uint64_t largest = inspect_histogram_percentile(histogram, 100);

    if (largest == histogram->minimum)
        inspect_out_format(out, "        %-9s%s\n", label, text(largest).text);
    else
        inspect_out_format(
            out, "        %-9smin %s, p50 %s, p90 %s, p99 %s, max %s\n", label,
            text(histogram->minimum).text, text(inspect_histogram_percentile(histogram, 50)).text,
            text(inspect_histogram_percentile(histogram, 90)).text,
            text(inspect_histogram_percentile(histogram, 99)).text, text(largest).text);
}

bool inspect_has_several_taps(const struct inspect_analysis *analysis)
{
    unsigned count = 0;

    for (unsigned i = 0; analysis->taps && i < analysis->taps->count; i++)
        count += analysis->tap_counts[i].packets > 0;
    return count > 1;
}

static void write_taps(struct inspect_out *out, const struct inspect_analysis *analysis)
{
    inspect_out_text(out, "\nTaps\n");
    for (unsigned i = 0; i < analysis->taps->count; i++) {
        const struct inspect_tap *tap = &analysis->taps->taps[i];
        const struct inspect_tap_counts *counts = &analysis->tap_counts[i];

        if (!counts->packets)
            continue;
        inspect_out_format(out, "  %s: %s", tap->name,
                           inspect_count_text(counts->packets, "packet", "packets").text);
        if (counts->missed)
            inspect_out_format(out, ", missed %" PRIu64, counts->missed);
        inspect_out_format(out, "; clock: %s\n", inspect_clock_text(tap->clock).text);
    }
}

static void write_hops(struct inspect_out *out, const struct inspect_analysis *analysis)
{
    size_t count = analysis->hops.count;

    if (count)
        inspect_out_text(out, "\nHops, most loss first\n");
    for (size_t i = 0; i < UTIL_MIN(count, HOPS_SHOWN); i++) {
        const struct inspect_hop *hop = analysis->hops.items[i];
        struct inspect_phrase events = inspect_hop_events_text(hop);

        inspect_out_format(out, "\n  %s > %s, from %s to %s\n        %s%s%s\n",
                           inspect_host_text(&hop->path->source).text,
                           inspect_host_text(&hop->path->destination).text,
                           analysis->taps->taps[hop->from].name, analysis->taps->taps[hop->to].name,
                           inspect_count_text(hop->packets, "packet", "packets").text,
                           events.text[0] ? ", " : "", events.text);
        write_percentiles(out, inspect_hop_is_timed(analysis, hop) ? "delay" : "queueing",
                          &hop->delays, inspect_duration_text);
    }
    if (count > HOPS_SHOWN)
        inspect_out_format(out, "\n  %zu more are left out; --json has them all.\n",
                           count - HOPS_SHOWN);
}

static void write_direction(struct inspect_out *out, const struct inspect_flow *flow,
                            const char *arrow)
{
    struct inspect_phrase operations = inspect_operations_text(flow);
    struct inspect_phrase trouble = inspect_trouble_text(flow->counts);

    inspect_out_format(out, "     %s %s, %s", arrow,
                       inspect_count_text(flow->counts[INSPECT_PACKETS], "packet", "packets").text,
                       inspect_size_text(flow->counts[INSPECT_PAYLOAD_BYTES]).text);
    if (inspect_goodput(flow) > 0)
        inspect_out_format(out, ", goodput %s", inspect_rate_text(inspect_goodput(flow)).text);
    inspect_out_format(out, "%s%s\n", operations.text[0] ? ": " : "", operations.text);
    write_percentiles(out, "size", &flow->sizes, inspect_size_text);
    write_percentiles(out, "latency", &flow->latencies, inspect_duration_text);
    if (trouble.text[0])
        inspect_out_format(out, "        %-9s%s\n", "events", trouble.text);
}

static void write_connections(struct inspect_out *out, const struct inspect_analysis *analysis)
{
    size_t count = analysis->connections.count;

    if (count)
        inspect_out_text(out, "\nConnections, busiest first\n");
    for (size_t i = 0; i < UTIL_MIN(count, CONNECTIONS_SHOWN); i++) {
        const struct inspect_flow *flow = analysis->connections.items[i];

        inspect_out_format(out, "\n  %s <> %s\n     %s, %s", inspect_sender_text(flow).text,
                           inspect_receiver_text(flow).text, inspect_kind_text(flow).text,
                           inspect_duration_text(inspect_connection_duration(flow)).text);
        if (flow->pairing != INSPECT_BY_HEADERS)
            inspect_out_format(out, ", %s", inspect_pairing_text(flow->pairing));
        inspect_out_text(out, "\n");
        write_direction(out, flow, "->");
        if (flow->peer)
            write_direction(out, flow->peer, "<-");
    }
    if (count > CONNECTIONS_SHOWN)
        inspect_out_format(out, "\n  %zu more are left out; --json has them all.\n",
                           count - CONNECTIONS_SHOWN);
}

void inspect_report_text(struct inspect_out *out, const struct inspect_report *report)
{
    const struct inspect_analysis *analysis = report->analysis;
    struct inspect_phrase trouble = inspect_trouble_text(analysis->totals);

    inspect_out_format(
        out, "%s%s: %s in %s, %s\n", report->name, report->partial ? " (in part)" : "",
        inspect_count_text(analysis->totals[INSPECT_PACKETS], "RDMA packet", "RDMA packets").text,
        inspect_count_text(analysis->frames, "frame", "frames").text,
        inspect_count_text(analysis->connections.count, "connection", "connections").text);
    if (analysis->frames)
        inspect_out_format(out, "Covers %s, from %s to %s\n",
                           inspect_duration_text(analysis->last_time - analysis->first_time).text,
                           inspect_date_text(analysis->first_time).text,
                           inspect_date_text(analysis->last_time).text);
    if (trouble.text[0])
        inspect_out_format(out, "In all: %s\n", trouble.text);
    if (analysis->crc_unchecked)
        inspect_out_format(out, "The CRCs of %s could not be checked.\n",
                           inspect_count_text(analysis->crc_unchecked, "packet", "packets").text);
    if (inspect_has_several_taps(analysis))
        write_taps(out, analysis);
    write_findings(out, analysis);
    write_hops(out, analysis);
    write_connections(out, analysis);
}
