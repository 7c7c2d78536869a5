/* uses: why */
/* A process's snapshot, through all that `why` does with it. Its two halves are the two samples. */
#include <stdlib.h>
#include <string.h>

#include "common/util/clock.h"
#include "watch/why/why.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void print(struct why_process *process)
{
    struct why_report report = {.processes = process, .count = 1};
    FILE *out = fopen("/dev/null", "we");

    if (!out)
        return;
    why_print_text(&report, out);
    why_print_json(&report, out);
    fclose(out);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    size_t half = size / 2;
    void *first = malloc(half + 1), *second = malloc(half + 1);
    struct why_process process = {.stopped = size % 2, .threads.count = 1};
    struct snapshot_view earlier;

    if (!first || !second)
        abort();
    memcpy(first, data, half);
    memcpy(second, data + half, half);
    if (!snapshot_view_of(&earlier, first, half))
        why_sample_take(&process.before, &earlier, UTIL_SECOND);
    if (!snapshot_view_of(&process.view, second, half) &&
        why_sample_take(&process.now, &process.view, 2 * UTIL_SECOND)) {
        why_judge(&process, 1, false);
        print(&process);
    }
    why_process_free(&process);
    free(first);
    free(second);
    return 0;
}
