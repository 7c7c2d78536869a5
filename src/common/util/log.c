#include "common/util/log.h"

#include <inttypes.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "common/util/sys.h"
#include "common/util/text.h"

enum {
    LINE_SIZE = 2048,
    COUNTED_LINE_SIZE = 1024,
    RECENT_LINES = 64,
    TRIES_FOR_RECENT = 100,
};

static struct {
    pid_t holder;  /* 0 if free; one that fork has left behind does not count */
    pid_t process; /* a child starts afresh */
    size_t count;  /* of all that were entered: the oldest makes way */
    struct recent_line {
        uint64_t repeats;
        char text[COUNTED_LINE_SIZE];
    } lines[RECENT_LINES];
    /* For the line in hand, since the caller may be deep in a stack of 16 KiB. */
    char text[LINE_SIZE], line[LINE_SIZE];
} recent;

bool util_explaining;
_Thread_local bool util_probing;
static int log_fd = STDERR_FILENO;

void util_log_to(int fd)
{
    log_fd = fd;
}

long util_write_without_signals(int fd, const void *bytes, size_t length)
{
    sigset_t signals, before, pending;

    sigemptyset(&signals);
    sigaddset(&signals, SIGPIPE);
    sigaddset(&signals, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &signals, &before);
    sigpending(&pending);
    long result = util_write(fd, bytes, length);
    int raised = result == -EPIPE ? SIGPIPE : result == -EFBIG ? SIGXFSZ : 0;

    if (raised && !sigismember(&pending, raised)) {
        sigemptyset(&signals);
        sigaddset(&signals, raised);
        util_syscall(SYS_rt_sigtimedwait, (long)&signals, 0, (long)&(struct timespec){0}, _NSIG / 8,
                     0);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return result;
}

int util_write_all(int fd, const void *bytes, size_t length)
{
    for (size_t done = 0; done < length;) {
        long written = util_write_without_signals(fd, (const char *)bytes + done, length - done);

        if (written > 0)
            done += (size_t)written;
        else if (written == -EAGAIN)
            util_syscall(SYS_ppoll, (long)&(struct pollfd){fd, POLLOUT, 0}, 1, 0, 0, 0);
        else if (written != -EINTR)
            return written ? (int)written : -EIO;
    }
    return 0;
}

static void print(char line[LINE_SIZE], const char *text, const char *suffix)
{
    size_t length = (size_t)(stpcpy(line, "verbena: ") - line);

    util_text_printable(line + length, LINE_SIZE - length - strlen(suffix), text, strlen(text));
    char *end = stpcpy(line + strlen(line), suffix);
    *end++ = '\n';
    util_write_without_signals(log_fd, line, (size_t)(end - line));
}

/* For when somebody else has the buffers of `recent`. */
static UTIL_OUT_OF_LINE void UTIL_PRINTF(1, 0)
    print_from_stack(const char *format, va_list arguments)
{
    char text[COUNTED_LINE_SIZE], line[LINE_SIZE];

    vsnprintf(text, sizeof(text), format, arguments);
    print(line, text, "");
}

/* It does not wait, since the holder may be the code that a signal interrupted. */
static bool take_recent(void)
{
    pid_t self = getpid();

    for (int tries = 0; __atomic_exchange_n(&recent.holder, self, __ATOMIC_ACQUIRE) == self;
         tries++) {
        if (tries == TRIES_FOR_RECENT)
            return false;
        sched_yield();
    }
    if (recent.process != self)
        recent.count = 0;
    recent.process = self;
    return true;
}

static void release_recent(void)
{
    __atomic_store_n(&recent.holder, 0, __ATOMIC_RELEASE);
}

static void print_repeats(struct recent_line *line)
{
    char suffix[48];

    if (!line->repeats)
        return;
    snprintf(suffix, sizeof(suffix), " (%" PRIu64 " more time%s)", line->repeats,
             line->repeats == 1 ? "" : "s");
    print(recent.line, line->text, suffix);
    line->repeats = 0;
}

/* Counts the line if it is a recent one, and otherwise makes it one. */
static bool is_repeat(const char *text)
{
    for (size_t i = 0; i < UTIL_MIN(recent.count, RECENT_LINES); i++) {
        if (strcmp(recent.lines[i].text, text) == 0) {
            recent.lines[i].repeats++;
            return true;
        }
    }
    struct recent_line *line = &recent.lines[recent.count % RECENT_LINES];

    if (recent.count++ >= RECENT_LINES)
        print_repeats(line);
    line->repeats = 0;
    memcpy(line->text, text, strlen(text) + 1);
    return false;
}

/* Returns whether the line was printed. */
static bool UTIL_PRINTF(2, 0) vlog(bool counted, const char *format, va_list arguments)
{
    int saved = errno;
    bool repeat = false;

    if (take_recent()) {
        vsnprintf(recent.text, counted ? COUNTED_LINE_SIZE : LINE_SIZE, format, arguments);
        repeat = counted && is_repeat(recent.text);
        if (!repeat)
            print(recent.line, recent.text, "");
        release_recent();
    } else {
        print_from_stack(format, arguments);
    }
    errno = saved;
    return !repeat;
}

void util_vlog(const char *format, va_list arguments)
{
    vlog(false, format, arguments);
}

bool util_log_counted(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    bool printed = vlog(true, format, arguments);
    va_end(arguments);
    return printed;
}

__attribute__((destructor)) void util_log_repeats(void)
{
    if (!util_explaining || !take_recent())
        return;
    for (size_t i = 0; i < UTIL_MIN(recent.count, RECENT_LINES); i++)
        print_repeats(&recent.lines[i]);
    release_recent();
}

void util_log(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    util_vlog(format, arguments);
    va_end(arguments);
}

int util_refuse(int error, const char *format, ...)
{
    if ((util_explaining && !util_probing) || error == EMFILE) {
        va_list arguments;

        va_start(arguments, format);
        vlog(true, format, arguments);
        va_end(arguments);
    }
    return -error;
}
