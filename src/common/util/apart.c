#include "common/util/apart.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "common/util/sys.h"

enum {
    STACK_SIZE = 256 * 1024,
};

/* clone's other name, which the sanitizers do not mistake for a fork. */
int __clone(int (*run)(void *), void *stack, int flags, void *argument, ...);

/* It lies at the bottom of the stack, which is shared memory for Valgrind's sake. */
struct job {
    long (*work)(void *argument);
    void *argument;
    long result;
};

static int run_job(void *argument)
{
    struct job *job = argument;

    job->result = job->work(job->argument);
    return 0;
}

static long run_on(char *stack, struct job wanted)
{
    struct job *job = (struct job *)stack;
    sigset_t all, old;

    *job = wanted;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    pid_t child = __clone(run_job, stack + STACK_SIZE, CLONE_VM | CLONE_VFORK, job);
    if (child < 0)
        job->result = -errno;
    else
        util_syscall(SYS_wait4, child, 0, __WALL, 0, 0);
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    long result = job->result;
    munmap(stack, STACK_SIZE);
    return result;
}

long util_run_apart(long (*work)(void *argument), void *argument)
{
    int saved = errno;
    char *stack = mmap(NULL, STACK_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    long result =
        stack == MAP_FAILED ? -ENOMEM : run_on(stack, (struct job){work, argument, -ECHILD});

    errno = saved;
    return result;
}
