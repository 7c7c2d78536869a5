#include "common/util/thread.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>

#define LEAST_STACK ((size_t)256 * 1024)

int util_start_thread(void *(*run)(void *argument), void *argument)
{
    pthread_attr_t attr;
    pthread_t handle;
    sigset_t blocked;
    size_t stack_size;

    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_attr_init(&attr);
    pthread_attr_setdetachstate(&attr, PTHREAD_CREATE_DETACHED);
    pthread_attr_setsigmask_np(&attr, &blocked);
    /* The default follows ulimit -s, which may be too little for us, or too much for ulimit -v. */
    pthread_attr_getstacksize(&attr, &stack_size);
    int error = stack_size < LEAST_STACK ? EAGAIN : pthread_create(&handle, &attr, run, argument);
    if (error == EAGAIN) {
        pthread_attr_setstacksize(&attr, LEAST_STACK);
        error = pthread_create(&handle, &attr, run, argument);
    }
    pthread_attr_destroy(&attr);
    return -error;
}
