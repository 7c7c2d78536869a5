#include "inspect/analyze.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <unistd.h>

#include "common/util/log.h"
#include "common/util/text.h"
#include "inspect/dump.h"
#include "inspect/report/report.h"

struct reading {
    struct inspect_filter *filter;
    struct inspect_decoder *decoder;
    struct inspect_analysis *analysis;
    uint64_t seen; /* RDMA packets, before the filter */
};

static void on_event(void *context, const struct inspect_event *event)
{
    struct reading *reading = context;

    reading->seen += inspect_event_is_rdma(event);
    if (inspect_filter_passes(reading->filter, event))
        inspect_analysis_see(reading->analysis, event);
}

static bool on_record(void *context, const struct inspect_record *record)
{
    struct reading *reading = context;

    inspect_analysis_see_frame(reading->analysis, record->time);
    inspect_decode(reading->decoder, record);
    return true;
}

static bool write_report(int fd, const char *name,
                         void (*form)(struct inspect_out *, const struct inspect_report *),
                         const struct inspect_report *report, struct inspect_problem *problem)
{
    struct inspect_out *out = inspect_new(sizeof(*out));

    out->fd = fd;
    form(out, report);
    inspect_out_flush(out);

    int error = out->error;

    free(out);
    return !error || inspect_fail(problem, "cannot write %s: %s", name, strerror(error));
}

static void warn(const struct reading *reading, const struct inspect_source *source)
{
    const struct inspect_analysis *analysis = reading->analysis;

    if (inspect_interrupted)
        util_log("warning: interrupted; the report covers the first %" PRIu64 " frames",
                 source->frames);
    if (analysis->untracked)
        util_log("warning: the capture has more than %d QPs; %" PRIu64
                 " packets of the later ones are only counted. A filter narrows it down",
                 INSPECT_FLOWS_MAX, analysis->untracked);
    if (!reading->seen && !source->cut)
        inspect_source_explain_silence(source);
    else if (reading->seen && !analysis->totals[INSPECT_PACKETS] && !analysis->pauses)
        util_log("the filter passes none of the %" PRIu64 " RDMA packets", reading->seen);
}

/* It is opened before the capture is read, so that a bad name does not cost a long wait. */
static int open_page(const struct inspect_source *source, const char *path,
                     struct inspect_problem *problem)
{
    if (!inspect_check_output(source, path, problem))
        return -1;

    int fd = strcmp(path, "-") ? open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)
                               : dup(STDOUT_FILENO);

    if (fd < 0)
        inspect_fail(problem, "cannot write %s: %s", path, strerror(errno));
    return fd;
}

bool inspect_analyze(struct inspect_source *source, struct inspect_filter *filter,
                     const struct inspect_analyze_options *options, size_t found[INSPECT_ERROR + 1],
                     struct inspect_problem *problem)
{
    int page = -1;

    if (!inspect_filter_check(filter, source->link, problem) ||
        (options->html && (page = open_page(source, options->html, problem)) < 0))
        return false;

    struct reading reading = {.filter = filter, .analysis = inspect_analysis_new(options->html)};
    char name[4 * sizeof(source->name)];

    reading.decoder = inspect_decoder_new(on_event, &reading);

    bool done = inspect_source_run(source, on_record, &reading, true, problem);
    struct inspect_report report = {
        .analysis = reading.analysis,
        .name = util_text_printable(name, sizeof(name), source->name, strlen(source->name)),
        .partial = !done || source->cut || inspect_interrupted,
    };

    inspect_decoder_finish(reading.decoder);
    inspect_analysis_finish(reading.analysis);
    for (size_t i = 0; i < reading.analysis->findings.count; i++)
        found[inspect_finding_severity(
            ((struct inspect_finding *)reading.analysis->findings.items[i])->id)]++;
    if (done)
        warn(&reading, source);

    bool printed = (done || reading.seen) && !(options->html && !strcmp(options->html, "-"));

    if (page >= 0) {
        done &= write_report(page, options->html, inspect_report_html, &report, problem);
        close(page);
    }
    if (printed)
        done &= write_report(STDOUT_FILENO, "the output",
                             options->json ? inspect_report_json : inspect_report_text, &report,
                             problem);
    inspect_analysis_free(reading.analysis);
    return done;
}
