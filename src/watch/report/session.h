/* One run of `check`: it takes each process's findings from the collector, and reports them. */
#pragma once

#include "common/util/table.h"
#include "watch/collector/collector.h"
#include "watch/findings/reader.h"
#include "watch/report/connections.h"
#include "watch/report/json.h"
#include "watch/report/suppress.h"

/* A finding of any number of processes. */
struct report_kind {
    enum rule_id rule;
    enum rule_severity severity;
    struct report_suppression *suppression; /* or NULL */
    unsigned processes;
    uint64_t count; /* in the processes that have ended */
};

/* Why a rule was blind in some process. */
struct report_gap {
    struct report_gap *next;
    uint32_t rules; /* a bit for each */
    char reason[];
};

struct report_session {
    /* Set these, and zero the rest. */
    int out; /* where the reports go */
    struct report_json json;
    struct report_suppressions suppressions;

    struct collector *collector;
    struct report_symbols *symbols;
    struct util_table kinds; /* struct report_kind, by a hash of rule, text and stacks */
    struct report_gap *gaps;
    struct util_table running; /* struct collector_process, by number */
    struct report_connections connections;
    char devices[128]; /* their names, as many as fit */
    uint64_t qps;
    uint64_t dropped[2];                     /* by severity */
    unsigned damaged, bypassed, overwhelmed; /* processes */
};

/* Sets the collector's context and its functions, other than `become`. */
void report_session_attach(struct report_session *session, struct collector *collector);

/*
 * Reports a finding that the command itself has made. The modules of stack N are those of
 * `owners[N]`, and it counts against `owners[0]`. Call it before any of them has ended.
 */
void report_session_add(struct report_session *session, const struct findings_entry *entry,
                        struct collector_process *const owners[]);

/* Has the summary say that a rule could not be applied. */
void report_session_gap(struct report_session *session, enum rule_id rule, const char *reason);

void report_session_free(struct report_session *session);

/* summary.c */

/* The processes that used RDMA, and whose findings could not all be read. */
unsigned report_lost_processes(const struct report_session *session);

/* Prints the summary, and returns whether there was an error. `conditions` may be empty. */
bool report_summarize(const struct report_session *session, const char *conditions);
