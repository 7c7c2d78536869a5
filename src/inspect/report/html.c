/* The report as one page that needs no script and no other file. Its size is bounded. */
#include <inttypes.h>

#include "inspect/report/report.h"
#include "page.css.h"

enum {
    FINDINGS_SHOWN = 300,
    LADDERS_OPEN = 3,
    CONNECTIONS_SHOWN = 500,
    HOPS_SHOWN = 500,
    TIMELINES_SHOWN = 16,
};

void inspect_write_escaped(struct inspect_out *out, const char *text)
{
    for (; *text; text++)
        inspect_out_format(out, strchr("<>&\"'", *text) ? "&#%d;" : "%c", *text);
}

static void write_tile(struct inspect_out *out, const char *label, uint64_t value)
{
    inspect_out_format(out, "<div><dt>%s</dt><dd>%" PRIu64 "</dd></div>", label, value);
}

static void write_summary(struct inspect_out *out, const struct inspect_report *report)
{
    static const char *const labels[INSPECT_COUNTS] = {
        [INSPECT_PACKETS] = "RDMA packets",
        [INSPECT_RETRANSMITTED] = "Retransmitted",
        [INSPECT_NAKS] = "NAKs",
        [INSPECT_RNR_NAKS] = "RNR NAKs",
        [INSPECT_TIMEOUTS] = "Timeouts",
        [INSPECT_CNPS] = "CNPs",
        [INSPECT_CE_MARKS] = "Congestion marks",
        [INSPECT_ICRC_ERRORS] = "Bad CRCs",
        [INSPECT_CAPTURE_DUPLICATES] = "Doubled by the capture",
        [INSPECT_UNCAPTURED] = "Missed by the capture",
    };
    const struct inspect_analysis *analysis = report->analysis;

    inspect_out_text(out, "<h1>");
    inspect_write_escaped(out, report->name);
    inspect_out_format(out, "</h1><p class=note>%s",
                       inspect_count_text(analysis->frames, "frame", "frames").text);
    if (analysis->frames)
        inspect_out_format(out, " covering %s, from %s to %s",
                           inspect_duration_text(analysis->last_time - analysis->first_time).text,
                           inspect_date_text(analysis->first_time).text,
                           inspect_date_text(analysis->last_time).text);
    inspect_out_format(out, ".%s</p><dl>",
                       report->partial ? " Only a part of the file could be read." : "");
    write_tile(out, "Connections", analysis->connections.count);
    for (size_t i = 0; i < INSPECT_COUNTS; i++)
        if (labels[i])
            write_tile(out, labels[i], analysis->totals[i]);
    if (analysis->crc_unchecked)
        write_tile(out, "CRCs not checked", analysis->crc_unchecked);
    write_tile(out, "Pause frames", analysis->pauses);
    inspect_out_text(out, "</dl>\n");
    if (!analysis->totals[INSPECT_PACKETS] && !analysis->pauses)
        return;
    inspect_out_text(out, "<h2>Timeline</h2><p class=note>Times count from the first RDMA packet. "
                          "Point at a bar for its value.</p>");
    inspect_draw_timeline(out, analysis, analysis->timeline, NULL);
}

static void write_finding(struct inspect_out *out, const struct inspect_analysis *analysis,
                          const struct inspect_finding *finding, bool open)
{
    const char *severity = inspect_severity_name(finding->severity);
    struct inspect_sentences sentences = inspect_finding_text(analysis, finding);

    inspect_out_format(out, "<article class=%s><b>%s: %s</b><p>", severity, severity,
                       inspect_finding_key(finding->id));
    inspect_write_escaped(out, sentences.what);
    inspect_out_text(out, "</p><p class=note>");
    inspect_write_escaped(out, sentences.cause);
    inspect_out_text(out, "</p>");
    if (finding->ladder && finding->ladder->count) {
        inspect_out_format(out,
                           "<details%s><summary>The messages around it; the frames named above are "
                           "shaded</summary>",
                           open ? " open" : "");
        inspect_draw_ladder(out, analysis, finding);
        inspect_out_text(out, "</details>");
    }
    inspect_out_text(out, "</article>\n");
}

static void write_findings(struct inspect_out *out, const struct inspect_analysis *analysis)
{
    struct inspect_list shown = inspect_findings_by_host(analysis, FINDINGS_SHOWN);

    inspect_out_format(out, "<h2>Findings</h2><p class=note>%s</p>",
                       shown.count ? "By host, worst first." : "None.");
    for (size_t i = 0; i < shown.count; i++) {
        const struct inspect_finding *finding = shown.items[i];

        if (inspect_starts_host(&shown, i))
            inspect_out_format(out, "<h3>%s</h3>",
                               finding->host ? inspect_host_text(finding->host).text
                                             : "The capture");
        write_finding(out, analysis, finding, i < LADDERS_OPEN && finding->severity > INSPECT_INFO);
    }
    if (shown.count < analysis->findings.count)
        inspect_out_format(
            out,
            "<p class=note>%zu lesser findings are left out; <code>--json</code> has them all.</p>",
            analysis->findings.count - shown.count);
    free(shown.items);
}

static void write_percentiles(struct inspect_out *out, const struct inspect_histogram *histogram,
                              struct inspect_phrase (*text)(uint64_t))
{
    static const unsigned percents[] = {50, 99};

    for (size_t i = 0; i < UTIL_COUNT(percents); i++)
        inspect_out_format(out, "<td class=number>%s",
                           histogram->total
                               ? text(inspect_histogram_percentile(histogram, percents[i])).text
                               : "");
}

static void write_taps(struct inspect_out *out, const struct inspect_analysis *analysis)
{
    inspect_out_text(out,
                     "<h2>Taps</h2><div class=scroll><table><thead><tr><th>Tap<th>Name"
                     "<th class=number>Packets<th class=number>Missed<th>Clock</thead><tbody>");
    for (unsigned i = 0; i < analysis->taps->count; i++) {
        const struct inspect_tap_counts *counts = &analysis->tap_counts[i];

        if (!counts->packets)
            continue;
        inspect_out_format(out, "<tr><td>tap %u<td>", i + 1);
        inspect_write_escaped(out, analysis->taps->taps[i].name);
        inspect_out_format(out, "<td class=number>%" PRIu64 "<td class=number>%" PRIu64 "<td>%s\n",
                           counts->packets, counts->missed,
                           inspect_clock_text(analysis->taps->taps[i].clock).text);
    }
    inspect_out_text(out, "</tbody></table></div>");
}

static void write_hops(struct inspect_out *out, const struct inspect_analysis *analysis)
{
    inspect_out_text(out,
                     "<h2>Hops</h2><p class=note>Most loss first.</p><div class=scroll><table>"
                     "<thead><tr><th>Traffic<th>From<th>To<th class=number>Packets"
                     "<th class=number>Delay p50<th class=number>p99<th>Events</thead><tbody>");
    for (size_t i = 0; i < UTIL_MIN(analysis->hops.count, HOPS_SHOWN); i++) {
        const struct inspect_hop *hop = analysis->hops.items[i];
        struct inspect_phrase events = inspect_hop_events_text(hop);

        inspect_out_format(out, "<tr><td class=ends>%s &rarr; %s<td>",
                           inspect_host_text(&hop->path->source).text,
                           inspect_host_text(&hop->path->destination).text);
        inspect_write_escaped(out, analysis->taps->taps[hop->from].name);
        inspect_out_text(out, "<td>");
        inspect_write_escaped(out, analysis->taps->taps[hop->to].name);
        inspect_out_format(out, "<td class=number>%" PRIu64, hop->packets);
        write_percentiles(out, &hop->delays, inspect_duration_text);
        inspect_out_format(out, "<td>%s%s\n", events.text,
                           inspect_hop_is_timed(analysis, hop)
                               ? ""
                               : " <span class=note>(delay above the least)</span>");
    }
    inspect_out_text(out, "</tbody></table></div>");
    if (analysis->hops.count > HOPS_SHOWN)
        inspect_out_format(
            out, "<p class=note>%zu more are left out; <code>--json</code> has them all.</p>",
            analysis->hops.count - HOPS_SHOWN);
}

static void write_direction(struct inspect_out *out, const struct inspect_flow *flow,
                            const char *arrow)
{
    double goodput = inspect_goodput(flow);

    inspect_out_format(
        out, "<tr><td>%s<td>%s<td class=number>%" PRIu64 "<td class=number>%s<td class=number>%s",
        arrow, inspect_operations_text(flow).text, flow->counts[INSPECT_PACKETS],
        inspect_size_text(flow->counts[INSPECT_PAYLOAD_BYTES]).text,
        goodput > 0 ? inspect_rate_text(goodput).text : "");
    write_percentiles(out, &flow->sizes, inspect_size_text);
    write_percentiles(out, &flow->latencies, inspect_duration_text);
    inspect_out_format(out, "<td>%s", inspect_trouble_text(flow->counts).text);
}

static void write_connections(struct inspect_out *out, const struct inspect_analysis *analysis)
{
    size_t count = analysis->connections.count;

    inspect_out_text(
        out, "<h2>Connections</h2><p class=note>Busiest first. Latency runs from a message's first "
             "packet to its answer, as seen at the capture point.</p><div "
             "class=scroll><table><thead><tr>"
             "<th>Way<th>Operations<th class=number>Packets<th class=number>Payload"
             "<th class=number>Goodput<th class=number>Size p50<th class=number>p99"
             "<th class=number>Latency p50<th class=number>p99<th>Events</thead>\n");
    for (size_t i = 0; i < UTIL_MIN(count, CONNECTIONS_SHOWN); i++) {
        const struct inspect_flow *flow = analysis->connections.items[i];

        inspect_out_format(out,
                           "<tbody><tr><td colspan=10><b class=ends>%s &harr; %s</b> &nbsp; <span "
                           "class=note>%s, %s, %s</span>",
                           inspect_sender_text(flow).text, inspect_receiver_text(flow).text,
                           inspect_kind_text(flow).text,
                           inspect_duration_text(inspect_connection_duration(flow)).text,
                           inspect_pairing_text(flow->pairing));
        write_direction(out, flow, "&rarr;");
        if (flow->peer)
            write_direction(out, flow->peer, "&larr;");
        inspect_out_text(out, "</tbody>\n");
    }
    inspect_out_text(out, "</table></div>");
    if (count > CONNECTIONS_SHOWN)
        inspect_out_format(
            out, "<p class=note>%zu more are left out; <code>--json</code> has them all.</p>",
            count - CONNECTIONS_SHOWN);
}

static void write_timelines(struct inspect_out *out, const struct inspect_analysis *analysis)
{
    unsigned shown = 0;

    for (size_t i = 0; i < analysis->connections.count && shown < TIMELINES_SHOWN; i++) {
        const struct inspect_flow *flow = analysis->connections.items[i];

        if (!flow->timeline || (flow->peer && !flow->peer->timeline))
            continue;
        if (!shown++)
            inspect_out_text(out, "<h2>Timelines of busy connections</h2>");
        inspect_out_format(out, "<h3>%s &harr; %s</h3>", inspect_sender_text(flow).text,
                           inspect_receiver_text(flow).text);
        inspect_draw_timeline(out, analysis, flow->timeline,
                              flow->peer ? flow->peer->timeline : NULL);
    }
}

void inspect_report_html(struct inspect_out *out, const struct inspect_report *report)
{
    const struct inspect_analysis *analysis = report->analysis;

    inspect_out_text(out, "<!DOCTYPE html>\n<html lang=en><head><meta charset=utf-8>"
                          "<meta name=viewport content='width=device-width,initial-scale=1'>"
                          "<link rel=icon href='data:,'><title>");
    inspect_write_escaped(out, report->name);
    inspect_out_text(out, " - verbena analyze</title><style>" PAGE_CSS "</style></head><body>\n");
    write_summary(out, report);
    if (inspect_has_several_taps(analysis))
        write_taps(out, analysis);
    write_findings(out, analysis);
    if (analysis->hops.count)
        write_hops(out, analysis);
    if (analysis->connections.count)
        write_connections(out, analysis);
    if (analysis->connections.count > 1)
        write_timelines(out, analysis);
    inspect_out_text(out, "</body></html>\n");
}
