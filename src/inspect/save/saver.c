#include "inspect/save/saver.h"

#include <stdio.h>
#include <time.h>

#include "common/util/clock.h"
#include "common/util/log.h"
#include "inspect/save/output.h"
#include "inspect/save/writer.h"

#define CAPTURE_MODE 0600 /* payloads are users' data */

struct inspect_saver {
    const struct inspect_save_options *options;
    const struct inspect_source *source;
    struct inspect_problem *problem;
    bool failed;
    bool pcapng;
    bool joined; /* several interfaces are being saved as pcap */

    uint64_t period_start;
    uint32_t periods; /* that have begun */
    uint64_t index;   /* of the file within its period */

    char name[PATH_MAX + 32];
    struct inspect_output output; /* its `fd` is -1 between files */
    struct inspect_writer writer;
};

static bool fail_to_write(struct inspect_saver *saver, int error)
{
    saver->failed = true;
    return inspect_fail(saver->problem, "cannot write %s: %s", saver->name, strerror(error));
}

static bool name_file(struct inspect_saver *saver)
{
    const struct inspect_save_options *options = saver->options;
    time_t start = (time_t)(saver->period_start / UTIL_SECOND);
    size_t length = (size_t)snprintf(saver->name, PATH_MAX, "%s", options->path);
    int digits = 0;

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
    if (options->period)
        length = strftime(saver->name, PATH_MAX, options->path, localtime(&start));
#pragma GCC diagnostic pop
    if (!length || length >= PATH_MAX)
        return inspect_fail(saver->problem, "the name after -w is empty or too long");
    for (uint32_t last = options->files ? options->files - 1 : 0; last; last /= 10)
        digits++;
    if (options->file_size && (digits || saver->index))
        sprintf(saver->name + length, "%0*llu", digits, (unsigned long long)saver->index);
    return true;
}

static bool open_file(struct inspect_saver *saver)
{
    const struct inspect_save_options *options = saver->options;
    const struct inspect_source *source = saver->source;

    if (!name_file(saver) || !inspect_check_output(source, saver->name, saver->problem) ||
        !inspect_output_open(&saver->output, saver->name, CAPTURE_MODE, saver->problem)) {
        saver->failed = true;
        return false;
    }
    inspect_writer_start(&saver->writer, saver->output.fd, saver->pcapng, source->link,
                         options->snap);
    if (options->eager && !inspect_output_commit(&saver->output, saver->problem))
        saver->failed = true;
    return !saver->failed;
}

static bool close_file(struct inspect_saver *saver, bool complete)
{
    if (saver->output.fd < 0)
        return !saver->failed;

    int error = inspect_writer_finish(&saver->writer, saver->source->link);

    if (complete && !error && !saver->failed)
        saver->failed = !inspect_output_commit(&saver->output, saver->problem);

    int close_error = inspect_output_close(&saver->output);

    if (!saver->failed && (error || close_error))
        fail_to_write(saver, error ? error : close_error);
    return !saver->failed;
}

/* A pcapng source may describe another interface at any time. What was saved is written anew. */
static bool convert_to_pcapng(struct inspect_saver *saver)
{
    struct inspect_output old = saver->output;
    bool visible = !*old.replacement.temporary;
    struct inspect_record record;

    int error = inspect_writer_finish(&saver->writer, saver->source->link);

    if (error)
        return fail_to_write(saver, error);

    struct inspect_source *saved = inspect_open_file(
        visible ? old.replacement.final : old.replacement.temporary, saver->problem);
    enum inspect_read result = INSPECT_READ_FAILED;

    saver->pcapng = true;
    saver->output.fd = -1;
    if (saved && open_file(saver))
        while ((result = inspect_source_next(saved, &record, saver->problem)) > 0)
            inspect_writer_add(&saver->writer, &record);
    if (saved)
        saved->close(saved);

    inspect_output_close(&old);
    return result == INSPECT_READ_END &&
           (!visible || inspect_output_commit(&saver->output, saver->problem));
}

static bool admit_interface(struct inspect_saver *saver, const struct inspect_record *record)
{
    const struct inspect_source *source = saver->source;

    if (saver->output.regular)
        return convert_to_pcapng(saver);
    if (record->link != source->link)
        return inspect_fail(saver->problem,
                            "%s has frames of several link types, which pcap cannot hold: add "
                            "--pcapng",
                            source->name);
    if (!saver->joined)
        util_log("warning: %s has several interfaces, which pcap does not tell apart: add --pcapng",
                 source->name);
    saver->joined = true;
    return true;
}

/* Whether the name is too coarse to tell the period from the last, as "%H%M" is with -G 10. */
static bool keeps_name(struct inspect_saver *saver)
{
    char last[sizeof(saver->name)];

    memcpy(last, saver->name, sizeof(last));

    bool same = name_file(saver) && !strcmp(last, saver->name);

    memcpy(saver->name, last, sizeof(last));
    return same;
}

bool inspect_saver_advance(struct inspect_saver *saver, uint64_t time)
{
    const struct inspect_save_options *options = saver->options;
    uint64_t period = options->period * UTIL_SECOND;

    if (!period || (saver->periods && time < saver->period_start + period))
        return !saver->failed;
    if (options->files && !options->file_size && saver->periods == options->files)
        return false;
    saver->period_start = time - (saver->periods++ ? (time - saver->period_start) % period : 0);
    if (keeps_name(saver))
        return true;
    if (!close_file(saver, true))
        return false;
    saver->index = 0;
    return open_file(saver);
}

bool inspect_saver_add(struct inspect_saver *saver, const struct inspect_record *record)
{
    const struct inspect_save_options *options = saver->options;

    if (options->file_size && saver->writer.size > options->file_size) {
        saver->index++;
        if (saver->index == options->files && !options->period)
            saver->index = 0;
        if (!close_file(saver, true) || !open_file(saver))
            return false;
    }
    if (record->interface && !saver->pcapng && !admit_interface(saver, record)) {
        saver->failed = true;
        return false;
    }
    inspect_writer_add(&saver->writer, record);
    return !saver->writer.out.error || fail_to_write(saver, saver->writer.out.error);
}

void inspect_saver_flush(struct inspect_saver *saver)
{
    if (saver->output.fd >= 0)
        inspect_out_flush(&saver->writer.out);
}

struct inspect_saver *inspect_saver_open(const struct inspect_save_options *options,
                                         const struct inspect_source *source,
                                         struct inspect_problem *problem)
{
    struct inspect_saver *saver = util_allocate(sizeof(*saver));
    bool opened = true;

    saver->options = options;
    saver->source = source;
    saver->problem = problem;
    saver->output.fd = -1;
    saver->pcapng = options->pcapng || source->interfaces > 1 ||
                    !strcasecmp(strrchr(options->path, '.') ?: "", ".pcapng");
    if (!options->period)
        opened = open_file(saver);
    else if (source->live) /* a file's first period starts with its first frame */
        opened = inspect_saver_advance(saver, util_clock(CLOCK_REALTIME));
    if (opened)
        return saver;
    inspect_saver_close(saver, false);
    return NULL;
}

bool inspect_saver_close(struct inspect_saver *saver, bool complete)
{
    bool done = close_file(saver, complete);

    inspect_writer_clear(&saver->writer);
    free(saver);
    return done;
}
