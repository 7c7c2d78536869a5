#include "inspect/dump.h"

#include <errno.h>
#include <inttypes.h>
#include <pcap/pcap.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/log.h"

struct dump {
    const struct inspect_dump_options *options;
    struct inspect_source *source;
    struct inspect_filter *filter;
    struct inspect_decoder *decoder;
    struct inspect_printer printer;
    bool json_pauses;

    const struct inspect_record *record; /* the one that is being decoded */
    bool record_wanted;
    uint64_t seen;  /* RDMA packets */
    uint64_t taken; /* lines printed, or else frames saved */

    pcap_dumper_t *file;
    int file_error;
    uint64_t unsaved; /* frames of another link type than the file's */
    struct inspect_out out;
};

static bool has_enough(const struct dump *dump)
{
    return dump->options->limit && dump->taken >= dump->options->limit;
}

static void print(struct dump *dump, const struct inspect_event *event)
{
    const struct inspect_dump_options *options = dump->options;

    if (options->json) {
        if (event->type == INSPECT_PAUSE && !dump->json_pauses)
            return;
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

static void on_event(void *context, const struct inspect_event *event)
{
    struct dump *dump = context;

    dump->seen += inspect_event_is_rdma(event);
    if (has_enough(dump) || !inspect_filter_passes(dump->filter, event))
        return;
    dump->record_wanted |= event->record == dump->record;
    if (dump->options->print && event->type != INSPECT_TCP)
        print(dump, event);
}

static void save(struct dump *dump, const struct inspect_record *record)
{
    struct pcap_pkthdr header = {
        .ts = {(time_t)(record->time / UTIL_SECOND), (suseconds_t)(record->time % UTIL_SECOND)},
        .caplen = record->captured,
        .len = record->length,
    };

    if (record->link != dump->source->link) {
        dump->unsaved++;
        return;
    }
    pcap_dump((u_char *)dump->file, &header, record->bytes);
    if (!dump->file_error && ferror(pcap_dump_file(dump->file)))
        dump->file_error = errno;
    dump->taken += !dump->options->print;
}

static void flush(void *context)
{
    struct dump *dump = context;

    inspect_out_flush(&dump->out);
    if (dump->file && pcap_dump_flush(dump->file) && !dump->file_error)
        dump->file_error = errno;
}

static bool on_record(void *context, const struct inspect_record *record)
{
    struct dump *dump = context;

    dump->record = record;
    dump->record_wanted = false;
    inspect_decode(dump->decoder, record);
    if (dump->file && dump->record_wanted)
        save(dump, record);
    if (dump->options->unbuffered)
        flush(dump);
    return !has_enough(dump) && !dump->out.error && !dump->file_error;
}

bool inspect_check_output(const struct inspect_source *source, const char *path,
                          struct inspect_problem *problem)
{
    struct stat input, output;

    if (source->live || fstat(source->fd, &input) || stat(path, &output) ||
        input.st_dev != output.st_dev || input.st_ino != output.st_ino)
        return true;
    problem->usage = true;
    return inspect_fail(problem, "%s is the capture that is being read: name another file", path);
}

static bool open_file(struct dump *dump, struct inspect_problem *problem)
{
    const char *path = dump->options->save_to;

    if (!inspect_check_output(dump->source, path, problem))
        return false;

    pcap_t *pcap = pcap_open_dead_with_tstamp_precision(dump->source->link, INSPECT_SNAP_MAX,
                                                        PCAP_TSTAMP_PRECISION_NANO);

    if (!pcap)
        return inspect_fail(problem, "out of memory");
    /* libpcap closes its stream, which must not be the command's own standard output. */
    FILE *stream = strcmp(path, "-") ? fopen(path, "we") : fdopen(dup(STDOUT_FILENO), "w");

    if (!stream)
        inspect_fail(problem, "cannot write %s: %s", path, strerror(errno));
    else if (!(dump->file = pcap_dump_fopen(pcap, stream)))
        inspect_fail(problem, "cannot write %s: %s", path, pcap_geterr(pcap));
    pcap_close(pcap);
    return dump->file;
}

static void summarise(const struct dump *dump)
{
    struct inspect_source *source = dump->source;

    if (source->live) {
        int64_t drops = source->drops(source);
        char dropped[64] = "drops unknown: the device does not count them";

        if (drops >= 0)
            snprintf(dropped, sizeof(dropped), "%" PRId64 " dropped", drops);
        util_log("%" PRIu64 " frames received, %" PRIu64 " RDMA packets, %" PRIu64 " %s, %s",
                 source->frames, dump->seen, dump->taken,
                 dump->options->print ? "shown" : "frames saved", dropped);
    }
    if (dump->unsaved)
        util_log("warning: %" PRIu64 " frames were not saved: a pcap file holds one link type",
                 dump->unsaved);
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

    if (for_kernel && source->prefilter)
        source->prefilter(source, for_kernel);
    source->idle = (struct inspect_idle){flush, dump};
    flush(dump);
    if (source->live)
        util_log("listening on %s", source->name);
    dump->decoder = inspect_decoder_new(on_event, dump);

    bool done = inspect_source_run(source, on_record, dump, progress, problem);

    dump->record = NULL;
    inspect_decoder_finish(dump->decoder);
    flush(dump);
    if (dump->file_error)
        return inspect_fail(problem, "cannot write %s: %s", dump->options->save_to,
                            strerror(dump->file_error));
    if (dump->out.error)
        return inspect_fail(problem, "cannot write the output: %s", strerror(dump->out.error));
    if (done)
        summarise(dump);
    return done;
}

bool inspect_dump(struct inspect_source *source, struct inspect_filter *filter,
                  const struct inspect_dump_options *options, struct inspect_problem *problem)
{
    struct dump *dump = inspect_new(sizeof(*dump));

    dump->options = options;
    dump->source = source;
    dump->filter = filter;
    dump->json_pauses = inspect_filter_names_pauses(filter);
    dump->out.fd = STDOUT_FILENO;
    dump->printer = (struct inspect_printer){.out = &dump->out,
                                             .clock = options->clock,
                                             .nanoseconds = options->nanoseconds,
                                             .colour = options->colour};

    bool done = inspect_filter_check(filter, source->link, problem) &&
                (!options->save_to || open_file(dump, problem)) && run(dump, problem);

    if (dump->file)
        pcap_dump_close(dump->file);
    source->idle = (struct inspect_idle){0};
    free(dump);
    return done;
}
