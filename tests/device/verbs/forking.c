/*
 * usage: verbs_forking
 *
 * Forks again and again while another thread makes the first QP, which waits for the broker
 * without the device's lock. Every child must survive the half-made QP.
 */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig/rig.h"

static atomic_bool made;

static void *make_qp(void *unused)
{
    rig_end(SETUP());
    made = true;
    return NULL;
}

int main(void)
{
    pthread_t thread;

    rig_open(NULL);
    OK(pthread_create(&thread, NULL, make_qp, NULL));
    while (!made) {
        int status;
        pid_t child = fork();

        if (child == 0)
            _exit(0);
        EQUAL(waitpid(child, &status, 0), child);
        EQUAL(status, 0);
    }
    return pthread_join(thread, NULL);
}
