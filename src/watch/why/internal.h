/* What the files of this folder share. */
#pragma once

#include <inttypes.h>

#include "common/util/endpoint.h"
#include "common/util/memory.h"
#include "common/util/names.h"
#include "common/util/units.h"
#include "watch/why/why.h"

/* A phrase, returned by value so that it can stand in an argument list. */
struct why_text {
    char text[400];
};

#define why_for_each(each, process, member)                   \
    for (struct why_##member * (each) = (process)->member##s; \
         (each) && (each) < (process)->member##s + (process)->member##_count; (each)++)

/* Declares `each`, which points at the blocks of one kind in turn. */
#define why_for_each_block(each, sample, kind, type)                                              \
    for (const struct type *(each) = (sample)->blocks[kind];                                      \
         (each) && (each) < (const struct type *)(sample)->blocks[kind] + (sample)->counts[kind]; \
         (each)++)

static inline bool why_is_device(const struct why_process *process)
{
    return process->view.header.writer == SNAPSHOT_BY_DEVICE;
}

static inline uint64_t why_age(const struct why_process *process, uint64_t time)
{
    return process->now.time - UTIL_MIN(time, process->now.time);
}

static inline struct snapshot_request why_request(const struct why_process *process,
                                                  const struct why_qp *qp, uint32_t index)
{
    return snapshot_read_request(&process->view, qp->now, index);
}

static inline uint32_t why_unacknowledged(const struct snapshot_events *events)
{
    return (uint32_t)UTIL_MAX((int32_t)(events->read - events->acknowledged), 0);
}

static inline const char *why_plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

/* With no other thread, nothing but what this one waits for can move the program on. */
static inline bool why_has_one_thread(const struct why_process *process)
{
    return process->threads.count == 1;
}

/* Of a stopped program it is not known which CQ it was polling. */
static inline bool why_may_be_awaited(const struct why_process *process, const struct why_cq *cq)
{
    return cq && (cq->awaited || (process->stopped && cq->now->polls));
}

/* sample.c */

/* The block, or NULL. */
const void *why_sample_find(const struct why_sample *sample, enum snapshot_kind kind, uint32_t id);
void why_sample_free(struct why_sample *sample);
bool why_samples_equal(const struct why_sample *a, const struct why_sample *b);

/* model.c */

/* Makes the process's channels, CQs and QPs from its samples. */
void why_build_model(struct why_process *process);
void why_forget_model(struct why_process *process);
struct why_channel *why_channel_of(const struct why_process *process, uint32_t id); /* or NULL */

/* findings.c */

const char *why_finding_id(const struct why_finding *finding);

struct why_subject {
    enum why_rank rank;
    struct why_qp *qp;
    const struct why_cq *cq;
    const struct snapshot_verdict *verdict;
};

/* The text is one or two sentences: what is wrong, and what to do. */
void why_find(struct why_process *process, struct why_subject subject, const char *format, ...)
    UTIL_PRINTF(3, 4);

/* Those of all processes, likeliest first. The caller frees the array. */
size_t why_sorted_findings(const struct why_report *report, const struct why_finding ***findings);

/* requests.c, completions.c and events.c */

void why_judge_requests(struct why_process *process);
void why_judge_completions(struct why_process *process);
void why_judge_events(struct why_process *process);

/* replies.c */

/* Adds, with no view yet, the peers whose reply the judged process may be waiting for. */
void why_add_repliers(struct why_report *repliers, const struct why_process *process);
/* Enters the QPs of a judged process whose last message it is still working on. */
void why_note_served(struct util_table *served, const struct why_process *replier);
bool why_awaits_reply(const struct why_process *process, const struct why_qp *qp);

/* wording.c */

struct why_text why_text(const char *format, ...) UTIL_PRINTF(1, 2);
/* "QP 0x01002a at 10.0.0.2" */
struct why_text why_peer_text(const struct why_qp *qp);
/* "send 7 (64 bytes)" */
struct why_text why_request_text(unsigned opcode, uint64_t wr_id, uint32_t length);
const char *why_arming_name(unsigned arming);
const char *why_channel_type_name(unsigned type);
const char *why_cm_state_name(unsigned state);
const char *why_cm_event_name(unsigned event);
/* The finding's text, with how many more objects it stands for. The caller frees it. */
char *why_finding_text(const struct why_finding *finding);
/* The sentence for a report that has no finding. */
struct why_text why_all_is_well(const struct why_report *report);

/* processes.c */

/* Fills in the report's processes, with their views. Returns false if it has set `problem`. */
bool why_find_processes(struct why_report *report);
void why_add_process(struct why_report *report, pid_t pid, const struct snapshot_view *view);
/* Maps the snapshot afresh, so that new blocks are seen. It keeps the old view if that fails. */
void why_renew_view(struct why_process *process);
bool why_fail(struct why_report *report, const char *format, ...) UTIL_PRINTF(2, 3);
bool why_fail_as_unreadable(struct why_report *report, pid_t pid, enum snapshot_problem problem);

/* threads.c */

/* Adds what the threads do now. Call it after taking a sample. */
void why_look_at_threads(struct why_process *process);
