#include "inspect/analyze.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/log.h"
#include "common/util/text.h"
#include "inspect/report/report.h"
#include "inspect/save/output.h"

struct run {
    const struct inspect_analyze_options *options;
    struct inspect_filter *filter;
    struct inspect_file *files;
    unsigned opened;
    struct inspect_taps *taps; /* NULL for one tap in one file */
    struct inspect_decoder *decoder;
    struct inspect_analysis *analysis;
    uint64_t seen; /* RDMA packets, before the filter */

    /* While one file is taken for one tap. */
    uint64_t tap_key;
    bool has_tap, has_second_tap;
};

static void check_tap(struct run *run, const struct inspect_event *event)
{
    uint64_t key = inspect_tap_key(event);

    run->has_second_tap |= run->has_tap && key != run->tap_key;
    run->has_tap = true;
    run->tap_key = key;
}

static void on_event(void *context, const struct inspect_event *event)
{
    struct run *run = context;

    /* The first event, and any that is not of a plain capture. */
    if (UTIL_UNLIKELY(!run->seen || run->tap_key || event->interface || event->tap->ifindex ||
                      event->tap->direction || event->tap->mirror))
        check_tap(run, event);
    run->seen += inspect_event_is_rdma(event);
    if (inspect_filter_passes(run->filter, event))
        inspect_analysis_see(run->analysis, event);
}

static bool on_record(void *context, const struct inspect_record *record)
{
    struct run *run = context;

    if (run->files->is_pipe)
        inspect_file_keep(run->files, record);
    inspect_analysis_see_frame(run->analysis, record->time);
    inspect_decode(run->decoder, record);
    return !run->has_second_tap || run->files->head_overflowed;
}

static void start_analysis(struct run *run)
{
    run->analysis = inspect_analysis_new(run->options->html);
    run->analysis->link_gbits = run->options->link_gbits;
}

/* One pass is enough unless a second tap shows; then it returns with no analysis. */
static bool read_one_tap(struct run *run, struct inspect_problem *problem)
{
    struct inspect_file *file = run->files;

    start_analysis(run);
    run->decoder = inspect_decoder_new(on_event, run);
    inspect_decoder_set_roce_port(run->decoder, run->options->roce_port);

    bool whole = inspect_source_run(file->source, on_record, run, true, problem);
    bool again = run->has_second_tap && !file->head_overflowed;

    inspect_decoder_finish(run->decoder);
    file->partial = file->source->cut;
    if (again) {
        inspect_analysis_free(run->analysis);
        run->analysis = NULL;
        run->seen = 0;
    } else if (run->has_second_tap) {
        util_log("warning: a second tap shows too late in %s for a pipe to be read again, so its "
                 "packets may pass for resends. Give a file instead",
                 file->name);
    }
    return whole;
}

static void on_merged_frame(void *context, const struct inspect_record *record)
{
    inspect_analysis_see_frame(((struct run *)context)->analysis, record->time);
}

static void on_merged_event(void *context, const struct inspect_event *event,
                            const struct inspect_transit *transit)
{
    struct run *run = context;
    struct inspect_event numbered = *event;

    run->seen += inspect_event_is_rdma(event);
    numbered.number = inspect_frame_place(run->taps, event->number).number;
    if (inspect_filter_passes(run->filter, &numbered))
        inspect_analysis_see_transit(run->analysis, event, transit);
}

static bool read_taps(struct run *run, struct inspect_problem *problem)
{
    struct inspect_merge_handlers handlers = {on_merged_frame, on_merged_event, run};

    run->taps = inspect_taps_new(run->files, run->opened, run->options->roce_port);

    bool whole = inspect_taps_survey(run->taps, problem);

    start_analysis(run);
    inspect_analysis_use_taps(run->analysis, run->taps);
    return inspect_taps_merge(run->taps, &handlers, problem) && whole;
}

static void warn(const struct run *run)
{
    const struct inspect_analysis *analysis = run->analysis;

    if (inspect_interrupted)
        util_log("warning: interrupted; the report covers the first %" PRIu64 " frames",
                 analysis->frames);
    if (analysis->untracked)
        util_log("warning: the capture has more than %d QPs; %" PRIu64
                 " packets of the later ones are only counted. A filter narrows it down",
                 INSPECT_FLOWS_MAX, analysis->untracked);
    if (!run->seen && !run->taps && !run->files->partial)
        inspect_source_explain_silence(run->files->source);
    else if (run->seen && !analysis->totals[INSPECT_PACKETS] && !analysis->pauses)
        util_log("the filter passes none of the %" PRIu64 " RDMA packets", run->seen);
}

bool inspect_may_be_capture(const char *path)
{
    struct stat status;
    char start[4096];
    int fd =
        !stat(path, &status) && S_ISREG(status.st_mode) ? open(path, O_RDONLY | O_CLOEXEC) : -1;

    if (fd < 0)
        return false;

    ssize_t count = read(fd, start, sizeof(start));

    close(fd);
    return count > 0 && !util_is_text(start, (size_t)count);
}

/* The page shows what the captures hold, so those who cannot read them cannot read it. */
static mode_t restrict_mode(mode_t mode, const struct stat *capture)
{
    if (!(capture->st_mode & S_IROTH))
        mode &= ~(mode_t)S_IRWXO;
    if (!(capture->st_mode & S_IROTH) &&
        (!(capture->st_mode & S_IRGRP) || capture->st_gid != getegid()))
        mode &= ~(mode_t)S_IRWXG;
    return mode;
}

static bool open_files(struct run *run, mode_t *page_mode, struct inspect_problem *problem)
{
    const struct inspect_analyze_options *options = run->options;

    while (run->opened < options->count) {
        struct inspect_file *file = &run->files[run->opened];
        struct stat status;

        if (!inspect_file_open(file, options->paths[run->opened++], problem) ||
            !inspect_filter_check(run->filter, file->link, problem) ||
            !inspect_check_output(file->source, "-", problem) ||
            (options->html && !inspect_check_output(file->source, options->html, problem)))
            return false;
        if (!fstat(file->source->fd, &status))
            *page_mode = restrict_mode(*page_mode, &status);
        if (options->count > 1 && !file->is_pipe) {
            file->source->close(file->source);
            file->source = NULL;
        }
    }
    return true;
}

/* It is opened before the captures are read, so that a bad name does not cost a long wait. */
static bool open_page(struct inspect_output *page, const char *path, mode_t mode,
                      struct inspect_problem *problem)
{
    struct stat old;

    if (strcmp(path, "-") != 0 && inspect_may_be_capture(path)) {
        problem->usage = true;
        return inspect_fail(problem,
                            "--html would replace %s, which is a capture or other binary data: "
                            "name another file",
                            path);
    }
    return inspect_output_open(page, path, stat(path, &old) ? mode : mode & old.st_mode, problem);
}

static bool write_report(int fd, const char *name,
                         void (*form)(struct inspect_out *, const struct inspect_report *),
                         const struct inspect_report *report, struct inspect_problem *problem)
{
    struct inspect_out *out = util_allocate(sizeof(*out));

    out->fd = fd;
    form(out, report);
    inspect_out_flush(out);

    int error = out->error;

    free(out);
    return !error || inspect_fail(problem, "cannot write %s: %s", name, strerror(error));
}

static bool write_reports(const struct run *run, struct inspect_output *page, bool whole,
                          struct inspect_problem *problem)
{
    const struct inspect_analyze_options *options = run->options;
    char name[1200];
    struct inspect_report report = {
        .analysis = run->analysis, .name = name, .partial = !whole || inspect_interrupted};
    bool printed = (whole || run->seen) && !(options->html && !strcmp(options->html, "-"));
    bool written = true;

    snprintf(name, sizeof(name), run->opened > 1 ? "%s and %u more" : "%s", run->files->name,
             run->opened - 1);
    for (unsigned i = 0; i < run->opened; i++)
        report.partial |= run->files[i].partial;
    /* Only a run that went well replaces an older page. */
    if (options->html)
        written = write_report(page->fd, options->html, inspect_report_html, &report, problem) &&
                  (!whole || inspect_interrupted || inspect_output_commit(page, problem));
    if (printed)
        written &= write_report(STDOUT_FILENO, "the output",
                                options->json ? inspect_report_json : inspect_report_text, &report,
                                problem);
    return written;
}

static bool read_and_report(struct run *run, struct inspect_output *page,
                            size_t found[INSPECT_ERROR + 1], struct inspect_problem *problem)
{
    bool whole = run->opened > 1 || read_one_tap(run, problem);

    if (!run->analysis)
        whole &= read_taps(run, problem);
    if (!run->seen)
        inspect_analysis_note_no_rdma(run->analysis,
                                      run->taps ? &run->taps->census : &run->files->source->census);
    inspect_analysis_finish(run->analysis);
    for (size_t i = 0; i < run->analysis->findings.count; i++)
        found[((struct inspect_finding *)run->analysis->findings.items[i])->severity]++;
    if (whole)
        warn(run);
    whole &= write_reports(run, page, whole, problem);
    inspect_analysis_free(run->analysis);
    if (run->taps)
        inspect_taps_free(run->taps);
    return whole;
}

bool inspect_analyze(struct inspect_filter *filter, const struct inspect_analyze_options *options,
                     size_t found[INSPECT_ERROR + 1], struct inspect_problem *problem)
{
    struct run run = {.options = options,
                      .filter = filter,
                      .files = util_allocate(options->count * sizeof(*run.files))};
    struct inspect_output page = {.fd = -1};
    mode_t mode = 0666;
    bool done = open_files(&run, &mode, problem) &&
                (!options->html || open_page(&page, options->html, mode, problem)) &&
                read_and_report(&run, &page, found, problem);
    int error = page.fd >= 0 ? inspect_output_close(&page) : 0;

    if (error && done)
        done = inspect_fail(problem, "cannot write %s: %s", options->html, strerror(error));
    for (unsigned i = 0; i < run.opened; i++)
        inspect_file_close(&run.files[i]);
    free(run.files);
    return done;
}
