/* uses: inspect */
/*
 * Several taps, through both passes and the reports. The input is a capture, and its last bytes say
 * what each tap makes of it: its clock, its snap length, and what it misses, doubles or changes.
 */
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "inspect/report/report.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

enum {
    TAPS = 3,
    FRAMES_MAX = 500,
};

struct habits {
    int8_t offset, drift;
    uint8_t snap, first, count, missed, doubled, changed;
};

struct copying {
    struct habits habits;
    FILE *file;
};

static struct inspect_out out = {.fd = -1};

static bool is_nth(uint64_t number, uint8_t period)
{
    return period && number % period == 0;
}

static bool copy_record(void *context, const struct inspect_record *record)
{
    const struct copying *copying = context;
    const struct habits *habits = &copying->habits;
    uint64_t time = record->time + (uint64_t)(habits->offset * INT64_C(100000007)) +
                    (uint64_t)(habits->drift * 100) * record->number;
    uint32_t captured = habits->snap ? UTIL_MIN(record->captured, habits->snap) : record->captured;
    uint32_t header[] = {(uint32_t)(time / 1000000000), time % 1000000000, captured,
                         record->length};

    if (record->number < habits->first || is_nth(record->number, habits->missed))
        return true;
    for (int copy = 0; copy <= is_nth(record->number, habits->doubled); copy++) {
        fwrite(header, sizeof(header), 1, copying->file);
        for (uint32_t i = 0; i < captured; i++)
            fputc(record->bytes[i] ^ (i && i == habits->changed ? 3 : 0), copying->file);
    }
    return record->number < (habits->count ? habits->first + habits->count : FRAMES_MAX);
}

static FILE *new_file(char path[32])
{
    FILE *file = fdopen(memfd_create("capture", MFD_CLOEXEC), "w");

    if (!file)
        abort();
    snprintf(path, 32, "/proc/self/fd/%d", fileno(file));
    return file;
}

static void make_tap(const char *original, struct copying copying)
{
    struct inspect_problem problem;
    struct inspect_source *source = inspect_open_file(original, &problem);

    if (!source)
        return;

    uint32_t header[] = {0xa1b23c4d, 0x40002, 0, 0, 0, (uint32_t)source->link};

    fwrite(header, sizeof(header), 1, copying.file);
    inspect_source_run(source, copy_record, &copying, false, &problem);
    source->close(source);
    fflush(copying.file);
}

static void on_frame(void *analysis, const struct inspect_record *record)
{
    inspect_analysis_see_frame(analysis, record->time);
}

static void on_event(void *analysis, const struct inspect_event *event,
                     const struct inspect_transit *transit)
{
    inspect_analysis_see_transit(analysis, event, transit);
}

static void analyze(struct inspect_file *files, unsigned count)
{
    struct inspect_taps *taps = inspect_taps_new(files, count, 0);
    struct inspect_analysis *analysis = inspect_analysis_new(true);
    struct inspect_report report = {.analysis = analysis, .name = "fuzz"};
    struct inspect_problem problem;

    inspect_taps_survey(taps, &problem);
    inspect_analysis_use_taps(analysis, taps);
    inspect_taps_merge(taps, &(struct inspect_merge_handlers){on_frame, on_event, analysis},
                       &problem);
    inspect_analysis_finish(analysis);
    inspect_report_text(&out, &report);
    inspect_report_json(&out, &report);
    inspect_report_html(&out, &report);
    inspect_analysis_free(analysis);
    inspect_taps_free(taps);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct habits habits[TAPS - 1];
    struct inspect_file files[TAPS];
    struct inspect_problem problem;
    char paths[TAPS][32];
    FILE *streams[TAPS];
    unsigned count = 0;

    if (size < sizeof(habits))
        return 0;
    size -= sizeof(habits);
    memcpy(habits, data + size, sizeof(habits));
    for (size_t i = 0; i < TAPS; i++)
        streams[i] = new_file(paths[i]);
    fwrite(data, 1, size, streams[0]);
    fflush(streams[0]);
    for (size_t i = 1; i < TAPS; i++)
        make_tap(paths[0], (struct copying){habits[i - 1], streams[i]});
    for (size_t i = 0; i < TAPS; i++)
        count += inspect_file_open(&files[count], paths[i], &problem);
    if (count)
        analyze(files, count);
    while (count)
        inspect_file_close(&files[--count]);
    for (size_t i = 0; i < TAPS; i++)
        fclose(streams[i]);
    return 0;
}
