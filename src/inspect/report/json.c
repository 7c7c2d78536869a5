/* The report for programs. It is written as it goes, since it can list half a million QPs. */
#include <stdio.h>

#include "inspect/print/fields.h"
#include "inspect/report/report.h"

static void write_counts(struct inspect_fields *f, const uint64_t *counts, const uint64_t *more)
{
    static const char *const keys[INSPECT_COUNTS] = {
        [INSPECT_PACKETS] = "packets",
        [INSPECT_PAYLOAD_BYTES] = "payload_bytes",
        [INSPECT_RETRANSMITTED] = "retransmitted",
        [INSPECT_NAKS] = "naks",
        [INSPECT_RNR_NAKS] = "rnr_naks",
        [INSPECT_TIMEOUTS] = "timeouts",
        [INSPECT_CNPS] = "cnps",
        [INSPECT_CE_MARKS] = "ce_marks",
        [INSPECT_ICRC_ERRORS] = "icrc_errors",
        [INSPECT_CAPTURE_DUPLICATES] = "capture_duplicates",
        [INSPECT_UNCAPTURED] = "uncaptured",
        [INSPECT_REORDERED] = "reordered",
    };

    for (size_t i = 0; i < INSPECT_COUNTS; i++)
        inspect_number(f, keys[i], counts[i] + (more ? more[i] : 0));
}

static void write_percentiles(struct inspect_fields *f, const char *name,
                              const struct inspect_histogram *histogram)
{
    if (!histogram->total) {
        inspect_null(f, name);
        return;
    }
    inspect_open(f, name);
    inspect_number(f, "count", histogram->total);
    inspect_number(f, "min", histogram->minimum);
    inspect_number(f, "p50", inspect_histogram_percentile(histogram, 50));
    inspect_number(f, "p90", inspect_histogram_percentile(histogram, 90));
    inspect_number(f, "p99", inspect_histogram_percentile(histogram, 99));
    inspect_number(f, "max", inspect_histogram_percentile(histogram, 100));
    inspect_close(f);
}

static void write_ends(struct inspect_fields *f, const struct inspect_flow *flow)
{
    bool tcp = flow->protocol == VERBENA_PROTOCOL_TCP;
    uint32_t source;
    bool known = inspect_flow_source(flow, &source);

    inspect_host(f, "src", &flow->path->source);
    inspect_host(f, "dst", &flow->path->destination);
    inspect_number_if(f, tcp ? "src_port" : "src_qp", known, source);
    inspect_number(f, tcp ? "dst_port" : "dest_qp", flow->destination);
}

static void write_direction(struct inspect_fields *f, const struct inspect_flow *flow)
{
    static const char *const operations[] = {"send", "write", "read", "atomic", "flush"};
    double goodput = UTIL_MIN(inspect_goodput(flow), 1e18);

    inspect_open(f, NULL);
    write_ends(f, flow);
    if (flow->protocol == VERBENA_PROTOCOL_ROCEV2)
        inspect_number_if(f, "src_port", flow->has_service, flow->source_port);
    inspect_number_if(f, "dscp", flow->has_dscp, flow->dscp);
    inspect_number_if(f, "mtu", flow->mtu || flow->agreed_mtu, flow->mtu ?: flow->agreed_mtu);
    write_counts(f, flow->counts, NULL);
    inspect_number(f, "rnr_wait_ns", flow->rnr_wait);
    inspect_number_if(f, "goodput_bps", goodput >= 0, (uint64_t)UTIL_MAX(goodput, 0));
    inspect_open(f, "operations");
    for (size_t i = 0; i < INSPECT_OPERATIONS; i++)
        inspect_number(f, operations[i], flow->operations[i]);
    inspect_close(f);
    write_percentiles(f, "size_bytes", &flow->sizes);
    write_percentiles(f, "latency_ns", &flow->latencies);
    inspect_close(f);
}

/* The place in `files` of the one that holds the frame. */
static size_t file_index(const struct inspect_analysis *analysis, uint64_t frame)
{
    const struct inspect_taps *taps = analysis->taps;

    return taps ? (size_t)(inspect_frame_place(taps, frame).file - taps->files) : 0;
}

static void write_connection(struct inspect_fields *f, const struct inspect_analysis *analysis,
                             const struct inspect_flow *flow)
{
    const struct inspect_flow *peer = flow->peer;

    inspect_open(f, NULL);
    inspect_text(f, "proto", inspect_protocol_key(flow->protocol));
    inspect_text(f, "service", inspect_service_name(flow));
    write_ends(f, flow);
    inspect_text(f, "paired_by", inspect_pairing_key(flow->pairing));
    inspect_number_if(f, "service_port", flow->service_port, flow->service_port);
    inspect_text(f, "upper", inspect_upper_key(flow->upper ?: peer ? peer->upper : 0));
    inspect_number(f, "first_frame", inspect_frame_place(analysis->taps, flow->first_frame).number);
    inspect_number(f, "first_frame_file", file_index(analysis, flow->first_frame));
    inspect_decimal(f, "start", inspect_connection_start(flow), 9);
    inspect_decimal(f, "duration", inspect_connection_duration(flow), 9);
    write_counts(f, flow->counts, peer ? peer->counts : NULL);
    inspect_open_array(f, "directions");
    write_direction(f, flow);
    if (peer)
        write_direction(f, peer);
    inspect_close_array(f);
    inspect_close(f);
}

static void write_hop_ends(struct inspect_fields *f, const struct inspect_analysis *analysis,
                           const struct inspect_hop *hop)
{
    inspect_text(f, "from_tap", hop ? analysis->taps->taps[hop->from].name : NULL);
    inspect_text(f, "to_tap", hop ? analysis->taps->taps[hop->to].name : NULL);
}

static void write_harm(struct inspect_fields *f, const struct inspect_analysis *analysis,
                       const struct inspect_finding *finding)
{
    if (finding->out_of)
        inspect_decimal(f, "share", (uint64_t)(1e9 * inspect_finding_share(finding) + 0.5), 9);
    else
        inspect_null(f, "share");
    inspect_number_if(f, "cost_ns", finding->cost, finding->cost);
    if (finding->assumes_speed && !analysis->link_gbits)
        inspect_number(f, "assumed_link_gbps", INSPECT_ASSUMED_GBITS);
    inspect_open_array(f, "worst");
    for (size_t i = 0; i < INSPECT_WORST_FLOWS && finding->worst[i]; i++) {
        const struct inspect_part *part = finding->worst[i];

        inspect_open(f, NULL);
        write_ends(f, part->flow);
        if (part->flow->protocol == VERBENA_PROTOCOL_ROCEV2)
            inspect_number_if(f, "src_port", part->flow->has_service, part->flow->source_port);
        inspect_number(f, "count", part->occurrences);
        inspect_number_if(f, "cost_ns", part->cost, part->cost);
        inspect_close(f);
    }
    inspect_close_array(f);
}

static void write_finding(struct inspect_fields *f, const struct inspect_report *report,
                          const struct inspect_finding *finding)
{
    const struct inspect_analysis *analysis = report->analysis;
    struct inspect_sentences sentences = inspect_finding_text(analysis, finding);
    char text[2 * sizeof(sentences.what)];

    snprintf(text, sizeof(text), "%s %s", sentences.what, sentences.cause);
    inspect_open(f, NULL);
    inspect_text(f, "id", inspect_finding_key(finding->id));
    inspect_text(f, "severity", inspect_severity_name(finding->severity));
    if (finding->host) {
        inspect_host(f, "host", finding->host);
        inspect_host(f, "peer", &finding->path->destination);
    } else {
        inspect_null(f, "host");
        inspect_null(f, "peer");
    }
    write_hop_ends(f, analysis, finding->hop);
    inspect_number(f, "count", finding->occurrences);
    write_harm(f, analysis, finding);
    inspect_open_array(f, "frames");
    for (size_t i = 0; i < finding->frame_count; i++)
        inspect_number(f, NULL, inspect_frame_place(analysis->taps, finding->frames[i]).number);
    inspect_close_array(f);
    inspect_open_array(f, "frame_files");
    for (size_t i = 0; i < finding->frame_count; i++)
        inspect_number(f, NULL, file_index(analysis, finding->frames[i]));
    inspect_close_array(f);
    inspect_text(f, "text", text);
    inspect_close(f);
}

static void write_signed(struct inspect_fields *f, const char *name, bool known, int64_t value)
{
    if (known)
        inspect_signed(f, name, value);
    else
        inspect_null(f, name);
}

static void write_tap(struct inspect_fields *f, const struct inspect_analysis *analysis,
                      unsigned index)
{
    static const char *const alignments[] = {"reference", "two-way", "one-way", NULL};
    const struct inspect_taps *taps = analysis->taps;
    const struct inspect_tap_clock *clock = taps->taps[index].clock;
    bool aligned = clock->alignment != INSPECT_CLOCK_UNRELATED;

    inspect_open(f, NULL);
    inspect_text(f, "name", taps->taps[index].name);
    inspect_open_array(f, "files");
    for (unsigned i = 0; i < taps->file_count; i++)
        if (taps->captures[i] == clock->capture)
            inspect_number(f, NULL, i);
    inspect_close_array(f);
    inspect_number(f, "packets", analysis->tap_counts[index].packets);
    inspect_number(f, "missed", analysis->tap_counts[index].missed);
    inspect_text(f, "clock", alignments[clock->alignment]);
    write_signed(f, "clock_offset_ns", aligned, inspect_clock_offset(clock));
    write_signed(f, "clock_drift_ppb", aligned,
                 (int64_t)(1e9 * UTIL_MAX(UTIL_MIN(inspect_clock_drift(clock), 1e9), -1e9)));
    inspect_number_if(f, "clock_error_ns", clock->alignment <= INSPECT_CLOCK_TWO_WAY, clock->error);
    inspect_close(f);
}

static void write_hop(struct inspect_fields *f, const struct inspect_analysis *analysis,
                      const struct inspect_hop *hop)
{
    static const struct inspect_histogram none;
    bool timed = inspect_hop_is_timed(analysis, hop);

    inspect_open(f, NULL);
    inspect_host(f, "src", &hop->path->source);
    inspect_host(f, "dst", &hop->path->destination);
    write_hop_ends(f, analysis, hop);
    inspect_number(f, "packets", hop->packets);
    inspect_number(f, "lost", hop->lost);
    inspect_number(f, "marked", hop->marked);
    inspect_number(f, "rewritten", hop->rewritten);
    inspect_number(f, "damaged", hop->damaged);
    write_percentiles(f, "delay_ns", timed ? &hop->delays : &none);
    write_percentiles(f, "queueing_ns", timed ? &none : &hop->delays);
    inspect_close(f);
}

static void write_taps(struct inspect_fields *f, const struct inspect_report *report)
{
    const struct inspect_analysis *analysis = report->analysis;
    const struct inspect_taps *taps = analysis->taps;

    inspect_open_array(f, "files");
    for (unsigned i = 0; i < (taps ? taps->file_count : 1); i++)
        inspect_text(f, NULL, taps ? taps->files[i].name : report->name);
    inspect_close_array(f);
    inspect_open_array(f, "taps");
    for (unsigned i = 0; taps && i < taps->count; i++)
        if (analysis->tap_counts[i].packets)
            write_tap(f, analysis, i);
    inspect_close_array(f);
    inspect_open_array(f, "hops");
    for (size_t i = 0; i < analysis->hops.count; i++)
        write_hop(f, analysis, analysis->hops.items[i]);
    inspect_close_array(f);
}

static void write_time(struct inspect_fields *f, const struct inspect_analysis *analysis)
{
    if (!analysis->frames) {
        inspect_null(f, "time");
        return;
    }
    inspect_open(f, "time");
    inspect_decimal(f, "start", analysis->first_time, 9);
    inspect_decimal(f, "end", analysis->last_time, 9);
    inspect_decimal(f, "duration", analysis->last_time - analysis->first_time, 9);
    inspect_close(f);
}

void inspect_report_json(struct inspect_out *out, const struct inspect_report *report)
{
    const struct inspect_analysis *analysis = report->analysis;
    struct inspect_fields fields = {.out = out, .json = true, .first = true}, *f = &fields;

    inspect_open(f, NULL);
    inspect_text(f, "file", report->name);
    inspect_flag(f, "partial", report->partial);
    write_time(f, analysis);
    inspect_open(f, "totals");
    inspect_number(f, "frames", analysis->frames);
    write_counts(f, analysis->totals, NULL);
    inspect_number(f, "pauses", analysis->pauses);
    inspect_number(f, "tcp_duplicates", analysis->tcp_duplicates);
    inspect_number(f, "untracked", analysis->untracked);
    inspect_close(f);
    inspect_number(f, "crc_unchecked", analysis->crc_unchecked);
    write_taps(f, report);
    inspect_open_array(f, "findings");
    for (size_t i = 0; i < analysis->findings.count; i++)
        write_finding(f, report, analysis->findings.items[i]);
    inspect_close_array(f);
    inspect_open_array(f, "connections");
    for (size_t i = 0; i < analysis->connections.count; i++)
        write_connection(f, analysis, analysis->connections.items[i]);
    inspect_close_array(f);
    inspect_close(f);
    inspect_out_text(out, "\n");
}
