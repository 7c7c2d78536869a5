#pragma once

#include <jansson.h>

#include "common/util/table.h"
#include "common/util/units.h"
#include "watch/trace/trace.h"

struct trace_process {
    struct trace_process *next;
    uint32_t pid;
    char command[64], host[128]; /* printable */
    bool running;
    uint64_t totals[JOURNAL_TOTALS];

    /* For the timeline. */
    uint32_t shown_pid;       /* unlike any other process's */
    bool shown;               /* the file had room for its name */
    struct util_table tracks; /* by QP id, until the process ends */
    uint64_t sent, received;  /* bytes of the QPs that are destroyed */
    struct trace_sample {
        uint64_t time, sent, received;
    } * samples;
    uint32_t sample_count;
    uint64_t sample_period;
};

/* The statistics of one QP or of several. A zeroed one is empty. */
struct trace_tally {
    uint64_t qps;
    struct trace_operation {
        struct journal_traffic traffic; /* without the requests that failed */
        uint64_t timed, latency_sum, latency_most;
    } operations[JOURNAL_OPERATIONS];
    uint64_t posted, unconfirmed, depth_sum, depth_most;
    uint64_t left_least_inverted;
    uint64_t errors[JOURNAL_STATUSES];
    uint64_t sizes[2][JOURNAL_SIZE_BUCKETS]; /* posted, received */
    uint64_t latencies[JOURNAL_LATENCY_BUCKETS];
};

/* One QP, or several that are alike as far as `level` says. */
struct trace_row {
    enum trace_level {
        TRACE_BY_QP,
        TRACE_BY_PROCESS, /* and device, type and peer */
        TRACE_BY_COMMAND, /* likewise */
        TRACE_REST,
    } level;
    const struct trace_process *process; /* of the first QP, as is `info` */
    struct journal_qp_info info;
    struct trace_tally tally;
};

struct trace_rows {
    struct trace_row **items;
    size_t count;
    struct util_table by_key; /* those that are not TRACE_BY_QP */
};

/* One QP's requests: the first ones of each queue, and its last few. */
struct trace_track {
    const struct trace_process *process;
    struct journal_qp_info info;
    uint64_t created, destroyed;
    struct trace_queue {
        uint64_t total;
        struct journal_request *first, last[JOURNAL_RECENT];
        size_t first_count, last_count;
        bool cut; /* no more may follow `first` */
    } queues[2];
};

struct trace_call {
    struct trace_call *next;
    const struct trace_process *process;
    uint64_t start, end;
    uint32_t thread;
    char text[]; /* printable */
};

struct trace_timeline {
    struct trace_track **tracks;
    size_t track_count;
    uint64_t requests;         /* all that ended, whether they are kept or not */
    uint64_t kept, queue_room; /* in `first`: of all queues, and at most of each */
    struct trace_call *calls, **calls_end;
    uint64_t call_count, call_bytes;
    struct util_table pids;
};

struct trace {
    struct trace_options options;
    const struct collector *collector;
    uint64_t start, end;
    struct trace_process *processes, **processes_end;
    unsigned live;
    bool other_hosts; /* some process has another host name than ours */
    uint64_t totals[JOURNAL_TOTALS];
    uint64_t failures;
    struct trace_rows rows;
    struct trace_tally all;
    struct trace_timeline timeline;
};

/* tally.c */
void trace_tally_of(struct trace_tally *tally, const struct journal_statistics *qp);
void trace_tally_add(struct trace_tally *sum, const struct trace_tally *more);
uint64_t trace_error_count(const struct trace_tally *tally); /* without flushes */
/* The operations from `first` up to `end`, as one. */
struct trace_operation trace_operations(const struct trace_tally *tally, unsigned first,
                                        unsigned end);
/* The middle of the bucket, or the longest latency if that is less. 0 if none was timed. */
uint64_t trace_percentile(const struct trace_tally *tally, double share);
/* Adds `row` to the one that is like it at that level, making it if need be. */
void trace_rows_add(struct trace_rows *rows, const struct trace_row *row, enum trace_level level);
bool trace_rows_have(const struct trace_rows *rows, const struct trace_row *row,
                     enum trace_level level);
void trace_rows_free(struct trace_rows *rows);

/* words.c. All text is printable. */
struct trace_text {
    char text[512];
};

struct trace_text trace_format(const char *format, ...) UTIL_PRINTF(1, 2);
struct trace_text trace_printable(const char *text);
const char *trace_plural(uint64_t count); /* "s" or "" */
const char *trace_operation_name(enum journal_operation operation);
const char *trace_request_name(const struct journal_request *request, bool receive);
const char *trace_status_name(unsigned status);
struct trace_text trace_flags_text(const struct journal_request *request);
bool trace_has_remote_address(const struct journal_request *request, bool receive);
/* "rping (pid 12)", with its host if the run has several. */
struct trace_text trace_process_text(const struct trace *trace,
                                     const struct trace_process *process);
/* "10.0.0.2", "LID 4", or "" */
struct trace_text trace_peer_host(const struct journal_qp_info *info);
/* "QP 0x000011 (RC) on mlx5_0 to QP 0x000012 at 10.0.0.2" */
struct trace_text trace_qp_text(const struct journal_qp_info *info);
/* 0 if it has none, or it is unknown. */
uint32_t trace_peer_qp(const struct journal_qp_info *info);

/* story.c */
void trace_tell_failure(struct trace *trace, const struct trace_process *process,
                        const struct journal_failure *failure);

/* timeline.c keeps what chrome.c writes. */
void trace_timeline_begin(struct trace *trace, struct collector_process *process);
void trace_timeline_sample(struct trace *trace, struct collector_process *process, bool last);
void trace_timeline_call(struct trace *trace, const struct trace_process *process,
                         const struct journal_call *call, const char *text);
void trace_timeline_qp(struct trace *trace, struct trace_process *process,
                       const struct journal_statistics *qp);
void trace_timeline_block(struct trace *trace, struct trace_process *process,
                          const struct journal_block *block);
void trace_timeline_free(struct trace_timeline *timeline);
