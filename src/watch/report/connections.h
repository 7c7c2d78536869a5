/*
 * The rules that compare the two ends of a connection, which may be in any two processes of the
 * run: path-mismatch and read-depth. findings/connection.h has what the processes tell.
 */
#pragma once

#include "common/util/table.h"
#include "watch/collector/collector.h"
#include "watch/findings/reader.h"

struct report_session;

/* It starts zeroed. */
struct report_connections {
    struct report_note *notes; /* that wait to be judged */
    size_t count, capacity;
    struct util_table ends;     /* by process and id */
    struct util_table unpaired; /* the oldest of a chain, by the two QP numbers */
};

/* Keeps a note of one of those rules for report_connections_judge. */
void report_connections_note(struct report_session *session, struct collector_process *owner,
                             const struct findings_entry *entry);

/* Judges the notes up to `time`, by which every process's must have been handed over. */
void report_connections_judge(struct report_session *session, uint64_t time);

/* Forgets a process's ends and notes. */
void report_connections_forget(struct report_session *session, struct collector_process *owner);

void report_connections_free(struct report_connections *connections);
