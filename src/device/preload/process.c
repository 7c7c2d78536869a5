/* The program's signal handlers, and its ways of ending that skip exit(). */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "device/engine/engine.h"
#include "device/preload/preload.h"
#include "device/verbs/verbs.h"

PRELOAD_EXPORT int sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
    if (verbs_guard_sigaction(number, action, old))
        return 0;
    return PRELOAD_NEXT(sigaction)(number, action, old);
}

/* Serves a call in the style of signal() if the guard holds that signal. */
static bool guard_serves(int number, sighandler_t *handler, int flags)
{
    struct sigaction action = {.sa_handler = *handler, .sa_flags = flags}, old;

    if (*handler == SIG_ERR || !verbs_guard_sigaction(number, &action, &old))
        return false;
    *handler = old.sa_handler;
    return true;
}

PRELOAD_EXPORT sighandler_t signal(int number, sighandler_t handler)
{
    if (guard_serves(number, &handler, SA_RESTART))
        return handler;
    return PRELOAD_NEXT(signal)(number, handler);
}

/* What signal() is called in a program that was compiled as strict ISO C. */
PRELOAD_EXPORT sighandler_t __sysv_signal(int number, sighandler_t handler)
{
    if (guard_serves(number, &handler, (int)(SA_RESETHAND | SA_NODEFER)))
        return handler;
    return PRELOAD_NEXT(__sysv_signal)(number, handler);
}

PRELOAD_EXPORT int pthread_sigmask(int how, const sigset_t *set, sigset_t *old)
{
    verbs_guard_restore_mask();
    return PRELOAD_NEXT(pthread_sigmask)(how, set, old);
}

PRELOAD_EXPORT int sigprocmask(int how, const sigset_t *set, sigset_t *old)
{
    verbs_guard_restore_mask();
    return PRELOAD_NEXT(sigprocmask)(how, set, old);
}

PRELOAD_EXPORT void _exit(int status)
{
    if (preload_started())
        engine_exit();
    PRELOAD_NEXT(_exit)(status);
    __builtin_unreachable();
}

PRELOAD_EXPORT void _Exit(int status)
{
    _exit(status);
}
