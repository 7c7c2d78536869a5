/*
 * The command's side of `trace` and `check`: it runs a program as a wrapper should, and reads the
 * journal of each of its processes that uses RDMA, in whatever namespace.
 *
 * When the program has ended, it waits for those processes, as `strace -f` does, and a little for
 * others that may yet use RDMA. A signal such as SIGTERM goes to the program and, once that has
 * ended, to those processes, and ends the wait a second later. It prints what keeps it
 * waiting, and why a journal cannot be read.
 */
#pragma once

#include "watch/journal/reader.h"

/* After exec, a process that uses RDMA again is a new one with the same pid. */
struct collector_process {
    unsigned number;            /* from 1 */
    uint32_t pid;               /* as the process knows it */
    pid_t local_pid;            /* as we know it, or 0 */
    char command[16], host[68]; /* terminated, but any bytes */
    bool running;               /* in `ended`: it has not, but the collector waits no longer */
    struct journal_reader reader;
    void *own; /* the caller's */
};

/* Any of the functions but `become` may be NULL. */
struct collector {
    char **words;    /* the program and its arguments */
    unsigned wishes; /* enum journal_wish */
    /* Runs in the child, to preload the layer and execute `words`. Returns an exit status. */
    int (*become)(char **words);
    void *context;

    void (*began)(void *context, struct collector_process *process);
    /* Within about 50 ms of its writing. See reader.h for what has been checked. */
    void (*record)(void *context, struct collector_process *process, enum journal_lane lane,
                   const struct journal_record *record);
    /* Once for each QP, when it is destroyed or its process ends. */
    void (*qp)(void *context, struct collector_process *process,
               const struct journal_statistics *qp);
    /* After the process's last QP. */
    void (*block)(void *context, struct collector_process *process,
                  const struct journal_block *block);
    /* For each process at least every 50 ms, and once more when it has ended. */
    void (*tick)(void *context, struct collector_process *process);
    /* The last call for a process, which is then freed. Its totals and findings can still be read.
     */
    void (*ended)(void *context, struct collector_process *process);

    /* The caller may set it at any time: a signal that the processes outlast then kills them. */
    bool hung;

    /* Results. */
    bool started;        /* whether the program was executed */
    int status;          /* the program's, as waitpid gives it */
    int interruption;    /* the signal that cut the wait for other processes short, or 0 */
    unsigned processes;  /* that handed over a journal, or tried to */
    unsigned unreadable; /* those whose journal was missing, damaged or from another release */
    unsigned abandoned;  /* processes of any kind that were still running */
};

/*
 * Returns 0, or a negative errno after saying why nothing could be started. Signals stay blocked,
 * so that the caller's report is not cut short; end with cli_end_as.
 */
int collector_run(struct collector *collector);
