/* The examples' command line: [--wr] [--threads] [--address ADDRESS] */
#pragma once

#include <pthread.h>
#include <stdio.h>

#include "work.h"

static void (*chosen)(void);

static inline void *in_thread(void *unused)
{
    (void)unused;
    chosen();
    return NULL;
}

/* Runs `function`, or with --threads runs it three times at once. Returns the exit status. */
static inline int start(void (*function)(void), char **words)
{
    pthread_t threads[3];
    unsigned count = 0;

    for (; *words; words++) {
        if (!strcmp(*words, "--wr"))
            settings.wr = true;
        else if (!strcmp(*words, "--threads"))
            count = sizeof(threads) / sizeof(*threads);
        else if (!strcmp(*words, "--address") && words[1])
            settings.address = *++words;
        else
            errx(2, "the options are --wr, --threads and --address ADDRESS");
    }
    setlinebuf(stdout);
    chosen = function;
    if (!count)
        function();
    for (unsigned i = 0; i < count; i++)
        check_verb(pthread_create(&threads[i], NULL, in_thread, NULL), "pthread_create");
    for (unsigned i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    return 0;
}
