/* The loop that reads any source: signals, waiting and progress. */
#include "inspect/source/source.h"

#include <inttypes.h>
#include <net/if.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/log.h"

#define PROGRESS_FRAMES 16384
#define PROGRESS_DELAY (500 * UTIL_MS)
#define PROGRESS_PERIOD (200 * UTIL_MS)
/* The kernel hands over a partly filled buffer only after a timeout, which this outlasts. */
#define DRAIN_TIME (200 * UTIL_MS)

volatile sig_atomic_t inspect_interrupted;

static const int stop_signals[] = {SIGINT, SIGTERM, SIGHUP};

static void on_signal(int number)
{
    (void)number;
    inspect_interrupted = 1;
}

void inspect_catch_signals(void)
{
    /* A second signal kills, in case the output is blocked. */
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART | SA_RESETHAND};

    for (size_t i = 0; i < UTIL_COUNT(stop_signals); i++) {
        struct sigaction old;

        sigaction(stop_signals[i], &action, &old);
        if (stop_signals[i] == SIGHUP && old.sa_handler == SIG_IGN) /* nohup */
            sigaction(SIGHUP, &old, NULL);
    }
}

void inspect_interrupt_after(uint64_t seconds)
{
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART}, NULL);
    alarm((unsigned)UTIL_MIN(seconds, INT32_MAX));
}

void inspect_wait(int fd, const struct inspect_idle *idle)
{
    struct pollfd poller = {.fd = fd, .events = POLLIN};
    /* Another thread may take the signal, so the flag is looked at now and then. */
    const int period_ms = 200;

    if (poll(&poller, 1, 0) > 0)
        return;
    if (idle->call)
        idle->call(idle->context);
    while (!inspect_interrupted && poll(&poller, 1, period_ms) == 0)
        continue;
}

struct inspect_source *inspect_open_live(const char *name,
                                         const struct inspect_live_options *options,
                                         struct inspect_problem *problem)
{
    if (!strncmp(name, "sflow:", 6))
        return inspect_open_sflow(name + 6, problem);
    if (!strcmp(name, "any") || if_nametoindex(name))
        return inspect_open_interface(name, options, problem);
    return inspect_open_adapter(name, options, problem);
}

struct meter {
    uint64_t due;
    bool shown;
};

static void show_progress(struct meter *meter, struct inspect_source *source)
{
    uint64_t now = util_now();

    if (now < meter->due)
        return;

    double done = source->progress ? source->progress(source) : -1;

    fprintf(stderr, "\rverbena: %" PRIu64 " frames read", source->frames);
    if (done >= 0)
        fprintf(stderr, " (%.0f%%)", 100 * done);
    *meter = (struct meter){.due = now + PROGRESS_PERIOD, .shown = true};
}

/* After a signal, a live source still gives what had arrived before it. */
static bool goes_on(const struct inspect_source *source, uint64_t *deadline)
{
    if (UTIL_LIKELY(!inspect_interrupted))
        return true;
    if (!*deadline)
        *deadline = util_now() + DRAIN_TIME;
    return source->live && util_now() < *deadline;
}

enum inspect_read inspect_source_next(struct inspect_source *source, struct inspect_record *record,
                                      struct inspect_problem *problem)
{
    *record = (struct inspect_record){.link = source->link, .source = source};

    enum inspect_read result = source->read(source, record, problem);

    if (result == INSPECT_READ_RECORD && (record->number = ++source->frames) == 1)
        source->first_time = record->time;
    return result;
}

bool inspect_source_run(struct inspect_source *source,
                        bool (*visit)(void *context, const struct inspect_record *record),
                        void *context, bool progress, struct inspect_problem *problem)
{
    struct meter meter = {.due = util_now() + PROGRESS_DELAY};
    struct inspect_record record;
    enum inspect_read result = INSPECT_READ_END;
    uint64_t deadline = 0;

    progress = progress && isatty(STDERR_FILENO);
    while (goes_on(source, &deadline) &&
           (result = inspect_source_next(source, &record, problem)) > 0) {
        if (result == INSPECT_READ_WAIT) {
            if (deadline)
                poll(&(struct pollfd){.fd = source->fd, .events = POLLIN}, 1, 20);
            else
                inspect_wait(source->fd, &source->idle);
            continue;
        }
        if (!visit(context, &record))
            break;
        if (progress && record.number % PROGRESS_FRAMES == 0)
            show_progress(&meter, source);
    }
    if (meter.shown)
        fputs("\r\033[K", stderr);
    if (source->idle.call) /* so that the warning follows the output */
        source->idle.call(source->idle.context);
    if (source->cut)
        util_log("warning: %s is cut short in the middle of frame %" PRIu64
                 "; all before it was read",
                 source->name, source->frames + 1);
    return result != INSPECT_READ_FAILED;
}

void inspect_source_explain_silence(const struct inspect_source *source)
{
    if (!source->frames && !source->live)
        util_log("no RDMA packets in %s: it holds no frames at all. %s", source->name,
                 source->hint);
    else
        util_log("no RDMA packets among the %" PRIu64 " frames of %s. %s%s", source->frames,
                 source->name, inspect_census_text(&source->census).text,
                 inspect_census_roce_port(&source->census) ? "" : source->hint);
}
