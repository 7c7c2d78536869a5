/*
 * The ways in which a program ends, each a last chance to see a changed buffer. We install no
 * handler for a signal, since the program could tell.
 */
#include <alloca.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/util/sys.h"
#include "watch/layer/next.h"
#include "watch/layer/observer.h"
#include "watch/rules/frame.h"
#include "watch/rules/memory.h"
#include "watch/rules/memory/loss.h"

/* A child of vfork shares our memory, but the requests are not its own. */
static _Atomic pid_t owner;

/*
 * Verbena's device unblocks SIGSEGV and SIGBUS to read memory. A query has it restore the program's
 * mask, which exec passes on, and look afresh at the mask of a handler.
 */
static void settle_signal_mask(void)
{
    pthread_sigmask(SIG_BLOCK, NULL, NULL);
}

/* A signal's handler may come here, having interrupted the holder of a lock. */
static void compare(const char *when, bool unwinds)
{
    UTIL_KEEP_ERRNO;

    if (!rules_memory_in_use() || getpid() != owner || rules_memory_is_held() ||
        watch_holds(&rules_frame_lock) || rules_is_allocating())
        return;
    settle_signal_mask();
    rules_compare_all(when, unwinds);
    settle_signal_mask();
}

/* The stack may be what is broken, and a second fault would spoil the core dump. */
void rules_crashing(void)
{
    compare("as the program crashed", false);
}

static void exiting(void)
{
    compare("at exit", true);
}

WATCH_EXPORT void _exit(int status)
{
    exiting();
    WATCH_NEXT(_exit)(status);
    __builtin_unreachable();
}

WATCH_EXPORT void _Exit(int status)
{
    exiting();
    WATCH_NEXT(_Exit)(status);
    __builtin_unreachable();
}

WATCH_EXPORT void abort(void)
{
    compare("at abort", true);
    WATCH_NEXT(abort)();
    __builtin_unreachable();
}

/* libc's own calls of abort do not come through ours. */
void __assert_fail(const char *condition, const char *file, unsigned line, const char *function);

WATCH_EXPORT void __assert_fail(const char *condition, const char *file, unsigned line,
                                const char *function)
{
    compare("at a failed assertion", true);
    WATCH_NEXT(__assert_fail)(condition, file, line, function);
    __builtin_unreachable();
}

/* exec */

#define EXEC(function, ...) (compare("at exec", true), WATCH_NEXT(function)(__VA_ARGS__))

WATCH_EXPORT int execve(const char *path, char *const words[], char *const environment[])
{
    return EXEC(execve, path, words, environment);
}

WATCH_EXPORT int execv(const char *path, char *const words[])
{
    return EXEC(execv, path, words);
}

WATCH_EXPORT int execvp(const char *file, char *const words[])
{
    return EXEC(execvp, file, words);
}

WATCH_EXPORT int execvpe(const char *file, char *const words[], char *const environment[])
{
    return EXEC(execvpe, file, words, environment);
}

WATCH_EXPORT int fexecve(int fd, char *const words[], char *const environment[])
{
    return EXEC(fexecve, fd, words, environment);
}

WATCH_EXPORT int execveat(int folder, const char *path, char *const words[],
                          char *const environment[], int flags)
{
    return EXEC(execveat, folder, path, words, environment, flags);
}

/* With the null pointer that ends them. */
static size_t count_words(va_list *rest)
{
    va_list copy;
    size_t count = 2;

    va_copy(copy, *rest);
    while (va_arg(copy, char *))
        count++;
    va_end(copy);
    return count;
}

/* The words go on the stack, since exec must work where malloc does not. */
static int exec_list(int (*exec)(const char *, char *const[], char *const[]), const char *path,
                     const char *first, va_list *rest, bool has_environment)
{
    size_t count = count_words(rest);
    char **words = alloca(count * sizeof(*words));

    words[0] = (char *)first;
    for (size_t i = 1; i < count; i++)
        words[i] = va_arg(*rest, char *);
    return exec(path, words, has_environment ? va_arg(*rest, char **) : environ);
}

#define LIST_FORM(name, exec, has_environment)                             \
    WATCH_EXPORT int name(const char *path, const char *first, ...)        \
    {                                                                      \
        va_list rest;                                                      \
        va_start(rest, first);                                             \
        int result = exec_list(exec, path, first, &rest, has_environment); \
        va_end(rest);                                                      \
        return result;                                                     \
    }

LIST_FORM(execl, execve, false)
LIST_FORM(execle, execve, true)
LIST_FORM(execlp, execvpe, false)

static void start(void)
{
    if (!owner)
        at_quick_exit(exiting);
    owner = getpid();
}

WATCH_OBSERVER(ending) = {.start = start, .exiting = exiting};
