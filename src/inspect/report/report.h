/* The three forms of a finished analysis. */
#pragma once

#include "inspect/analysis/wording.h"
#include "inspect/print/out.h"

struct inspect_report {
    const struct inspect_analysis *analysis;
    const char *name; /* of the capture: printable UTF-8 */
    bool partial;     /* the file is cut or damaged, or reading was interrupted */
};

void inspect_report_text(struct inspect_out *out, const struct inspect_report *report);
void inspect_report_json(struct inspect_out *out, const struct inspect_report *report);
void inspect_report_html(struct inspect_out *out, const struct inspect_report *report);

/*
 * The worst `limit` findings, grouped by host; a host's place is that of its worst. The caller
 * frees the list's `items`.
 */
struct inspect_list inspect_findings_by_host(const struct inspect_analysis *analysis, size_t limit);

/* Whether the finding at `index` of such a list is its host's first. */
bool inspect_starts_host(const struct inspect_list *findings, size_t index);

/* Whether more than one saw RDMA. */
bool inspect_has_several_taps(const struct inspect_analysis *analysis);

void inspect_write_escaped(struct inspect_out *out, const char *text);

/* Inline SVG, from charts.c and ladder.c. Either timeline may be NULL. */
void inspect_draw_timeline(struct inspect_out *out, const struct inspect_analysis *analysis,
                           const struct inspect_timeline *one,
                           const struct inspect_timeline *other);
void inspect_draw_ladder(struct inspect_out *out, const struct inspect_analysis *analysis,
                         const struct inspect_finding *finding);
