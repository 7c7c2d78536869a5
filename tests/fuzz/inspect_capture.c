/* uses: inspect */
/* A capture file, through the readers, the decoder, every printer, the analysis and its reports. */
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "inspect/marks.h"
#include "inspect/print/print.h"
#include "inspect/report/report.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define FRAMES_MAX 2000

static struct inspect_out out = {.fd = -1};
static struct inspect_printer printer = {.out = &out, .colour = true};

static struct inspect_marks *marks;

static void on_event(void *analysis, const struct inspect_event *decoded)
{
    struct inspect_event marked = *decoded, *event = &marked;

    inspect_analysis_see(analysis, decoded);
    inspect_mark(marks, event);
    inspect_print_line(&printer, event);
    inspect_print_json(&out, event, event->number % 16 == 1);
    if (event->number % 16 == 2) {
        inspect_print_headers(&out, event);
        inspect_print_hex(&out, event, true, true);
    }
}

/* A copy of the exact size lets the sanitizer see a read past the frame. */
static bool on_record(void *decoder, const struct inspect_record *record)
{
    struct inspect_record copy = *record;
    uint8_t *bytes = util_allocate(record->captured);

    copy.bytes = memcpy(bytes, record->bytes, record->captured);
    inspect_decode(decoder, &copy);
    free(bytes);
    return record->number < FRAMES_MAX;
}

static void read_all(struct inspect_source *source)
{
    struct inspect_analysis *analysis = inspect_analysis_new(true);
    struct inspect_decoder *decoder = inspect_decoder_new(on_event, analysis);
    struct inspect_report report = {.analysis = analysis, .name = "fuzz"};
    struct inspect_problem problem;

    marks = inspect_marks_new();
    inspect_source_run(source, on_record, decoder, false, &problem);
    inspect_decoder_finish(decoder);
    inspect_marks_free(marks);
    inspect_out_text(&out, inspect_census_text(&source->census).text);
    inspect_analysis_finish(analysis);
    inspect_report_text(&out, &report);
    inspect_report_json(&out, &report);
    inspect_report_html(&out, &report);
    inspect_analysis_free(analysis);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    int fd = memfd_create("capture", MFD_CLOEXEC);
    struct inspect_problem problem;
    char path[64];

    if (fd < 0 || write(fd, data, size) != (ssize_t)size)
        abort();
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);

    struct inspect_source *source = inspect_open_file(path, &problem);

    if (source) {
        read_all(source);
        source->close(source);
    }
    close(fd);
    return 0;
}
