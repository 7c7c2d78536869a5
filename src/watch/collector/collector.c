/* Starts the program, passes signals on, and decides when the run is over. */
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include "common/util/log.h"
#include "common/util/memory.h"
#include "common/util/sys.h"
#include "watch/collector/internal.h"

#define BUSY_PERIOD_MS 10
#define IDLE_PERIOD_MS 50
#define BEFORE_SAYING_WHY UTIL_SECOND
#define FOR_OTHERS (2 * UTIL_SECOND) /* to end, or to begin to use RDMA */
#define AFTER_A_SIGNAL UTIL_SECOND
#define BEFORE_KILLING (2 * UTIL_SECOND)
#define LAST_ROUNDS 16 /* for journals that wait for room when the run is cut short */
#define SPARE_DESCRIPTORS 24

struct run {
    struct collector *collector;
    struct collector_sockets sockets;
    struct collector_journals journals;
    struct util_table earlier_children;
    unsigned room; /* for journals, under the limit on descriptors */
    int signals;
    pid_t program;       /* 0 once it has ended */
    uint64_t ended;      /* when it did */
    uint64_t last_alive; /* when it, or a process with a journal, was last seen */
    uint64_t give_up;    /* after a signal */
    uint64_t signalled;  /* when the first such came */
    int last_signal;     /* that asked the run to end */
    bool must_pass_on;   /* it did not come from the terminal */
    bool said_why;

    /* What the program inherits, and we change for ourselves. */
    sigset_t mask;
    struct sigaction on_child;
};

/* A socket must not take the place of a standard stream that is closed. */
static void fill_standard_streams(void)
{
    int fd;

    while ((fd = open("/dev/null", O_RDWR | O_CLOEXEC)) >= 0 && fd <= STDERR_FILENO)
        continue;
    util_close(&fd);
}

static int take_signals(struct run *run)
{
    sigset_t all;

    /* Job control stops and continues us along with the program. */
    sigfillset(&all);
    sigdelset(&all, SIGTSTP);
    sigdelset(&all, SIGTTIN);
    sigdelset(&all, SIGTTOU);
    sigprocmask(SIG_BLOCK, &all, &run->mask);
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, &run->on_child);
    run->signals = signalfd(-1, &all, SFD_CLOEXEC | SFD_NONBLOCK);
    return run->signals < 0 ? -errno : 0;
}

static _Noreturn void be_program(struct run *run, pid_t parent, int failure)
{
    int status = 1;

    /* Whoever kills the command means the program, as under `run`. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigaction(SIGCHLD, &run->on_child, NULL);
    sigprocmask(SIG_SETMASK, &run->mask, NULL);
    if (getppid() == parent && collector_export(&run->sockets))
        status = run->collector->become(run->collector->words);
    util_write(failure, "", 1);
    _exit(status);
}

static int start_program(struct run *run)
{
    pid_t self = getpid();
    int failure[2];

    if (pipe2(failure, O_CLOEXEC))
        return -errno;
    collector_note_children(&run->earlier_children);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    run->program = fork();
    if (!run->program)
        be_program(run, self, failure[1]);
    int error = run->program < 0 ? -errno : 0;

    close(failure[1]);
    run->collector->started = !error && util_read(failure[0], &(char){0}, 1) == 0;
    close(failure[0]);
    return error;
}

/* Each journal takes a descriptor. Returns how many there is room for. */
static unsigned make_room(void)
{
    struct rlimit files = {0};

    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    rlim_t limit = UTIL_MIN(files.rlim_cur, INT32_MAX);

    return limit > SPARE_DESCRIPTORS + 2 ? (unsigned)limit - SPARE_DESCRIPTORS : 2;
}

static void pass_to_the_rest(const struct run *run, int number)
{
    for (struct collector_journal *journal = run->journals.first; journal; journal = journal->next)
        if (journal->process.local_pid > 0)
            kill(journal->process.local_pid, number);
}

static void interrupt(struct run *run)
{
    run->give_up = UTIL_MIN(run->give_up, util_now() + AFTER_A_SIGNAL);
    if (run->must_pass_on)
        pass_to_the_rest(run, run->last_signal);
}

static void reap(struct run *run)
{
    int status;

    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (pid != run->program)
            continue;
        run->collector->status = status;
        run->program = 0;
        run->ended = run->last_alive = util_now();
        if (run->last_signal) {
            collector_read_journals(&run->journals, false);
            interrupt(run);
        }
    }
}

static void take_signal(struct run *run, const struct signalfd_siginfo *info)
{
    int number = (int)info->ssi_signo;
    /* The terminal signals the program itself, but for a hang-up; an alarm may be inherited. */
    bool pass_on = info->ssi_code != SI_KERNEL || number == SIGHUP || number == SIGALRM;

    /* Our own failed write, or the program's signal to its group or its parent. */
    if (number == SIGCHLD ||
        (info->ssi_code <= 0 && info->ssi_pid &&
         (info->ssi_pid == (uint32_t)getpid() || info->ssi_pid == (uint32_t)run->program)))
        return;
    if (run->program && pass_on)
        kill(run->program, number);
    if (number != SIGINT && number != SIGTERM && number != SIGHUP && number != SIGQUIT &&
        number != SIGALRM) {
        if (!run->program && pass_on)
            pass_to_the_rest(run, number);
        return;
    }
    struct sigaction action;

    /* As under nohup. */
    if (!sigaction(number, NULL, &action) && action.sa_handler == SIG_IGN)
        return;
    run->last_signal = number;
    run->signalled = UTIL_MIN(run->signalled, util_now());
    run->must_pass_on = pass_on;
    if (!run->program) {
        run->collector->interruption = number;
        interrupt(run);
    }
}

/* A handler that only sets a flag, or that tidies up, does not end a process that hangs. */
static void kill_if_hung(struct run *run)
{
    if (!run->collector->hung || !run->journals.count || run->signalled == UTIL_NEVER ||
        util_now() < UTIL_MIN(run->give_up, run->signalled + BEFORE_KILLING))
        return;
    util_log("the program hangs in spite of the signal, so it is killed");
    run->signalled = UTIL_NEVER;
    run->give_up = UTIL_MAX(run->give_up, util_now() + AFTER_A_SIGNAL);
    pass_to_the_rest(run, SIGKILL);
    if (run->program)
        kill(run->program, SIGKILL);
}

static void wait_for_news(struct run *run, bool busy)
{
    struct pollfd sources[1 + UTIL_COUNT(run->sockets.polled)];
    unsigned count = COLLECTOR_LISTENERS + run->sockets.callers;
    bool soon = busy || !run->program || run->collector->wishes;
    struct signalfd_siginfo info;

    memcpy(sources, run->sockets.polled, count * sizeof(sources[0]));
    sources[count] = (struct pollfd){run->signals, POLLIN, 0};
    poll(sources, count + 1,
         run->program && !run->journals.count && sources[0].events ? -1
         : soon                                                    ? BUSY_PERIOD_MS
                                                                   : IDLE_PERIOD_MS);
    while (util_read(run->signals, &info, sizeof(info)) == sizeof(info))
        take_signal(run, &info);
    reap(run);
}

static void say_why(struct run *run)
{
    const struct collector_process *first = &run->journals.first->process;

    if (run->journals.count == 1)
        util_log("%s has ended; waiting for %s (pid %u), which uses RDMA; Ctrl-C ends the wait",
                 run->collector->words[0], first->command, first->pid);
    else
        util_log("%s has ended; waiting for %u processes that use RDMA, such as %s (pid %u); "
                 "Ctrl-C ends the wait",
                 run->collector->words[0], run->journals.count, first->command, first->pid);
    run->said_why = true;
}

/* For when the program has ended, and has left `others` running. */
static bool is_over(struct run *run, bool had_journals, unsigned others)
{
    uint64_t now = util_now();

    if (now >= run->give_up)
        return true;
    if (!run->journals.count)
        return !had_journals && (!others || now >= run->last_alive + FOR_OTHERS);
    run->last_alive = now;
    if (!run->said_why && !run->last_signal && now >= run->ended + BEFORE_SAYING_WHY)
        say_why(run);
    return false;
}

static void follow(struct run *run)
{
    char example[64] = "";
    unsigned others = 0;

    run->room = make_room();
    for (bool busy = false;;) {
        wait_for_news(run, busy);
        /* Counted first, since a process hands its journal over before it ends. */
        if (!run->program)
            others = collector_count_children(&run->earlier_children, example, sizeof(example));
        collector_receive(&run->sockets, &run->journals, run->room);
        /* Then more may be waiting for room. */
        bool had_any = run->journals.count;

        busy = collector_read_journals(&run->journals, false);
        kill_if_hung(run);
        if (!run->program && is_over(run, had_any, others))
            break;
    }
    run->collector->abandoned = UTIL_MAX(others, run->journals.count);
    if (run->journals.count)
        util_log("%s (pid %u)%s still running; the report covers the run so far",
                 run->journals.first->process.command, run->journals.first->process.pid,
                 run->journals.count == 1 ? " is" : " and others are");
    else if (others)
        util_log("%s%s still running, with no use of RDMA so far; the report does not wait",
                 example, others == 1 ? " is" : " and others are");
    for (int round = 0; round < LAST_ROUNDS && run->journals.count; round++) {
        collector_read_journals(&run->journals, true);
        if (round + 1 < LAST_ROUNDS)
            collector_receive(&run->sockets, &run->journals, run->room);
    }
}

int collector_run(struct collector *collector)
{
    struct run *run = util_allocate(sizeof(*run));

    run->collector = run->journals.collector = collector;
    run->journals.end = &run->journals.first;
    run->signals = -1;
    run->give_up = run->signalled = UTIL_NEVER;
    fill_standard_streams();
    int error = collector_listen(&run->sockets, collector->wishes);

    error = error ?: take_signals(run);
    error = error ?: start_program(run);
    if (error)
        util_log("cannot start %s: %s", collector->words[0], strerror(-error));
    else
        follow(run);
    collector_stop_listening(&run->sockets);
    util_close(&run->signals);
    util_table_clear(&run->earlier_children);
    free(run);
    return error;
}
