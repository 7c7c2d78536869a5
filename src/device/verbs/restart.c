#include "device/verbs/restart.h"

#include <signal.h>

#include "common/util/sys.h"

#define ASK_EVERY (10 * UTIL_MS)

enum {
    RESTARTS = 1,
    INTERRUPTS = 2
};

static __thread struct {
    uint64_t time;
    unsigned kinds;
} handlers __attribute__((tls_model("initial-exec")));

/* A thread brings these on itself, which it cannot while it sleeps. */
static bool is_fault(int signal)
{
    return signal == SIGSEGV || signal == SIGBUS || signal == SIGILL || signal == SIGFPE ||
           signal == SIGTRAP || signal == SIGSYS;
}

static unsigned kinds_of_handlers(void)
{
    UTIL_KEEP_ERRNO;
    unsigned kinds = 0;
    struct sigaction action;
    sigset_t blocked;

    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    for (int signal = 1; signal < NSIG; signal++) {
        if (is_fault(signal) || sigismember(&blocked, signal) || sigaction(signal, NULL, &action))
            continue;
        /* One with SA_RESETHAND is gone once it has run, but leaves its flags. */
        if (action.sa_handler != SIG_IGN &&
            (action.sa_handler != SIG_DFL || (action.sa_flags & SA_RESETHAND)))
            kinds |= action.sa_flags & SA_RESTART ? RESTARTS : INTERRUPTS;
    }
    return kinds;
}

bool verbs_handlers_agree(uint64_t now)
{
    if (now - handlers.time > ASK_EVERY) {
        handlers.kinds = kinds_of_handlers();
        handlers.time = now;
    }
    return handlers.kinds != (RESTARTS | INTERRUPTS);
}

bool verbs_handler_interrupts(void)
{
    unsigned before = handlers.kinds;

    handlers.kinds = kinds_of_handlers();
    return (handlers.kinds ?: before) == INTERRUPTS;
}
