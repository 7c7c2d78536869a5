#include "inspect/dump.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "common/util/log.h"
#include "inspect/marks.h"

struct dump {
    const struct inspect_dump_options *options;
    struct inspect_source *source;
    struct inspect_filter *filter;
    struct inspect_decoder *decoder;
    struct inspect_marks *marks; /* NULL if nothing would use them */
    struct inspect_saver *saver; /* or NULL */
    struct inspect_printer printer;
    bool json_pauses, json_tcp;
    bool stops_on_marks;
    bool prefiltered; /* the kernel withholds frames, so gaps mean nothing */

    const struct inspect_record *record; /* the one that is being decoded */
    bool record_wanted;
    uint64_t seen;       /* RDMA packets */
    uint64_t taken;      /* lines printed, or else frames saved */
    uint64_t limit;      /* of `taken` */
    uint64_t stop_frame; /* the first that `stop_on` passed, or 0 */
    struct inspect_out out;
};

static bool has_enough(const struct dump *dump)
{
    return dump->taken >= dump->limit;
}

static bool is_printed(const struct dump *dump, const struct inspect_event *event)
{
    bool json = dump->options->json;

    if (event->type == INSPECT_TCP)
        return (event->resend || event->gap) && (!json || dump->json_tcp);
    return event->type != INSPECT_PAUSE || !json || dump->json_pauses;
}

static void print(struct dump *dump, const struct inspect_event *event)
{
    const struct inspect_dump_options *options = dump->options;

    if (options->json) {
        inspect_print_json(&dump->out, event, options->hex);
    } else {
        inspect_print_line(&dump->printer, event);
        if (options->verbose)
            inspect_print_headers(&dump->out, event);
        if (options->hex)
            inspect_print_hex(&dump->out, event, options->hex > 1, options->hex_text);
    }
    dump->taken++;
}

static void start_countdown(struct dump *dump, const struct inspect_event *event)
{
    /* A frame that is only saved is counted once it has been decoded. */
    uint64_t taken = dump->taken + (!dump->options->print && dump->record_wanted);

    dump->stop_frame = event->number;
    dump->limit = UTIL_MIN(dump->limit, taken + dump->options->stop_after);
}

static void on_event(void *context, const struct inspect_event *decoded)
{
    struct dump *dump = context;
    const struct inspect_dump_options *options = dump->options;
    /* The decoder's event is not constant, and it reads neither mark. */
    struct inspect_event *event = (struct inspect_event *)decoded;

    dump->seen += inspect_event_is_rdma(event);
    if (has_enough(dump))
        return;
    /* Marking costs a third as much as decoding, so hosts that the filter leaves out are spared. */
    if (dump->marks && (dump->stops_on_marks || inspect_filter_needs_marks(dump->filter, event))) {
        inspect_mark(dump->marks, event);
        event->gap *= !dump->prefiltered;
    }
    if (inspect_filter_passes(dump->filter, event)) {
        dump->record_wanted |= event->record == dump->record;
        if (options->print && is_printed(dump, event))
            print(dump, event);
    }
    if (options->stop_on && !dump->stop_frame && inspect_filter_passes(options->stop_on, event))
        start_countdown(dump, event);
}

static void flush(void *context)
{
    struct dump *dump = context;

    inspect_out_flush(&dump->out);
    if (dump->saver)
        inspect_saver_flush(dump->saver);
}

static bool on_record(void *context, const struct inspect_record *record)
{
    struct dump *dump = context;

    if (dump->saver && !inspect_saver_advance(dump->saver, record->time))
        return false;
    dump->record = record;
    dump->record_wanted = false;
    inspect_decode(dump->decoder, record);
    if (dump->saver && dump->record_wanted) {
        if (!inspect_saver_add(dump->saver, record))
            return false;
        dump->taken += !dump->options->print;
    }
    if (dump->options->unbuffered)
        flush(dump);
    return !has_enough(dump) && !dump->out.error;
}

static void summarise(const struct dump *dump)
{
    struct inspect_source *source = dump->source;
    unsigned port = inspect_census_roce_port(&source->census);

    if (source->live) {
        int64_t drops = source->drops(source);
        char dropped[64] = "drops unknown: the device does not count them";

        if (drops >= 0)
            snprintf(dropped, sizeof(dropped), "%" PRId64 " dropped", drops);
        util_log("%" PRIu64 " frames received, %" PRIu64 " RDMA packets, %" PRIu64 " %s, %s",
                 source->frames, dump->seen, dump->taken,
                 dump->options->print ? "shown" : "frames saved", dropped);
    }
    if (dump->stop_frame)
        util_log("--stop-on matched frame %" PRIu64, dump->stop_frame);
    else if (dump->options->stop_on)
        util_log("--stop-on matched no packet");
    if (dump->seen && port)
        util_log("warning: UDP port %u looks like RoCE too: add --roce-port %u", port, port);
    if (!dump->seen && !has_enough(dump) && !source->cut)
        inspect_source_explain_silence(source);
    else if (!dump->taken && dump->seen && !source->live)
        util_log("the filter passes none of the %" PRIu64 " RDMA packets", dump->seen);
}

static bool run(struct dump *dump, struct inspect_problem *problem)
{
    struct inspect_source *source = dump->source;
    const char *for_kernel = inspect_filter_for_kernel(dump->filter);
    bool progress = !source->live && !(dump->options->print && isatty(STDOUT_FILENO));

    dump->prefiltered = for_kernel && source->prefilter && !dump->options->stop_on;
    if (dump->prefiltered)
        source->prefilter(source, for_kernel);
    source->idle = (struct inspect_idle){flush, dump};
    flush(dump);
    if (source->live)
        util_log("listening on %s", source->name);
    dump->decoder = inspect_decoder_new(on_event, dump);
    inspect_decoder_set_roce_port(dump->decoder, dump->options->roce_port);

    bool done = inspect_source_run(source, on_record, dump, progress, problem);

    dump->record = NULL;
    inspect_decoder_finish(dump->decoder);
    flush(dump);
    if (dump->out.error)
        return inspect_fail(problem, "cannot write the output: %s", strerror(dump->out.error));
    return done;
}

static bool prepare(struct dump *dump, struct inspect_problem *problem)
{
    const struct inspect_dump_options *options = dump->options;
    struct inspect_filter *stop_on = options->stop_on;

    dump->json_tcp = inspect_filter_take_marks(dump->filter);
    dump->stops_on_marks = stop_on && inspect_filter_take_marks(stop_on);
    if (!inspect_filter_check(dump->filter, dump->source->link, problem) ||
        (stop_on && !inspect_filter_check(stop_on, dump->source->link, problem)))
        return false;
    if (options->print && !inspect_check_output(dump->source, "-", problem))
        return false;
    if (options->print || dump->json_tcp || dump->stops_on_marks)
        dump->marks = inspect_marks_new();
    return !options->save.path ||
           (dump->saver = inspect_saver_open(&options->save, dump->source, problem));
}

bool inspect_dump(struct inspect_source *source, struct inspect_filter *filter,
                  const struct inspect_dump_options *options, struct inspect_problem *problem)
{
    struct dump *dump = util_allocate(sizeof(*dump));

    dump->options = options;
    dump->source = source;
    dump->filter = filter;
    dump->limit = options->limit ? options->limit : UINT64_MAX;
    dump->json_pauses = inspect_filter_names_pauses(filter);
    dump->out.fd = STDOUT_FILENO;
    dump->printer = (struct inspect_printer){.out = &dump->out,
                                             .clock = options->clock,
                                             .nanoseconds = options->nanoseconds,
                                             .colour = options->colour};

    /* A reader that leaves, as `head` does, ends the command only once the saver has tidied up. */
    sigset_t broken_pipe, old_mask;

    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    sigprocmask(SIG_BLOCK, &broken_pipe, &old_mask);

    bool done = prepare(dump, problem) && run(dump, problem);

    if (dump->saver)
        done &= inspect_saver_close(dump->saver, done);
    sigprocmask(SIG_SETMASK, &old_mask, NULL);
    if (done)
        summarise(dump);
    if (dump->marks)
        inspect_marks_free(dump->marks);
    source->idle = (struct inspect_idle){0};
    free(dump);
    return done;
}
