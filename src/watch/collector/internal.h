#pragma once

#include <poll.h>

#include "common/util/table.h"
#include "watch/collector/collector.h"

enum {
    COLLECTOR_LISTENERS = 2, /* one with an abstract name, and one with an unlinked file */
    COLLECTOR_MAX_CALLERS = 1024,
};

/* A process whose journal is being read. */
struct collector_journal {
    struct collector_process process;
    struct collector *collector;
    struct collector_journal *next;
    int file; /* opened afresh, so that it does not share the writer's lock */
};

struct collector_journals {
    struct collector *collector;
    struct collector_journal *first, **end;
    unsigned count;
};

/* Takes over `file`, which is negative if none came. */
void collector_add_journal(struct collector_journals *journals, const struct journal_hello *hello,
                           pid_t local_pid, int file);

/* Reads each, and finishes those whose process has ended, or all. Returns whether any had news. */
bool collector_read_journals(struct collector_journals *journals, bool finish_all);

struct collector_sockets {
    uint64_t address[JOURNAL_ADDRESS_PARTS];
    int file; /* the descriptor that the program inherits, or -1 */
    /* The listeners, and then the callers whose message has yet to come, oldest first. */
    struct pollfd polled[COLLECTOR_LISTENERS + COLLECTOR_MAX_CALLERS];
    unsigned callers;
};

int collector_listen(struct collector_sockets *sockets, unsigned wishes);

/* In the child: tells the program where the sockets are. */
bool collector_export(const struct collector_sockets *sockets);

/* Takes in the journals that have come, up to `room` of them. The rest wait. */
void collector_receive(struct collector_sockets *sockets, struct collector_journals *journals,
                       unsigned room);
void collector_stop_listening(struct collector_sockets *sockets);

/* Notes the children that this process had before it became the command. */
void collector_note_children(struct util_table *earlier);

/* Counts the other children, but for brokers, and names one. Orphans are our children too. */
unsigned collector_count_children(const struct util_table *earlier, char *example, size_t size);
