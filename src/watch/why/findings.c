#include <stdlib.h>

#include "common/util/text.h"
#include "watch/why/internal.h"

/* These ids are a promise to users. */
const char *why_finding_id(const struct why_finding *finding)
{
    static const char *const ids[WHY_RANKS] = {
        [WHY_UNACKED_EVENT] = "unacked-event",   [WHY_DEVICE_FAILED] = "device-failed",
        [WHY_CQ_OVERRUN] = "cq-overrun",         [WHY_PEER_HAS_NO_RECEIVE] = "no-receive",
        [WHY_PEER_SILENT] = "peer-silent",       [WHY_QP_ERROR] = "qp-error",
        [WHY_QP_NOT_READY] = "qp-not-ready",     [WHY_CQ_NOT_ARMED] = "cq-not-armed",
        [WHY_SOLICITED_ONLY] = "solicited-only", [WHY_NOTHING_SIGNALLED] = "nothing-signalled",
        [WHY_WRONG_CHANNEL] = "unread-event",    [WHY_CQ_NOT_POLLED] = "cq-not-polled",
        [WHY_NO_RECEIVE] = "no-receive",         [WHY_PACKETS_DROPPED] = "packets-dropped",
        [WHY_NOT_ACCEPTED] = "not-accepted",     [WHY_UNREAD_CM_EVENT] = "unread-event",
        [WHY_PEER_DEAD] = "peer-silent",         [WHY_NOTICED_ERROR] = "qp-error",
        [WHY_NOTHING_POSTED] = "nothing-posted", [WHY_MET_NO_RECEIVE] = "no-receive",
    };

    return ids[finding->rank];
}

void why_find(struct why_process *process, struct why_subject subject, const char *format, ...)
{
    enum snapshot_cause cause = subject.verdict
                                    ? UTIL_MIN(subject.verdict->cause, SNAPSHOT_CAUSE_UNKNOWN)
                                    : SNAPSHOT_CAUSES;

    if (subject.qp)
        subject.qp->flagged = true;
    why_for_each (known, process, finding) {
        if (known->rank == subject.rank && known->cause == cause) {
            known->count++;
            return;
        }
    }
    process->findings =
        util_resize(process->findings, process->finding_count + 1, sizeof(*process->findings));

    struct why_finding *finding = &process->findings[process->finding_count++];

    *finding = (struct why_finding){.rank = subject.rank,
                                    .cause = cause,
                                    .process = process,
                                    .qp = subject.qp,
                                    .cq = subject.cq,
                                    .count = 1};
    UTIL_FORMAT(finding->text, format);
}

static int compare_findings(const void *first, const void *second)
{
    const struct why_finding *a = *(const struct why_finding *const *)first,
                             *b = *(const struct why_finding *const *)second;

    if (a->rank != b->rank)
        return (int)a->rank - (int)b->rank;
    return a->cause != b->cause ? (int)a->cause - (int)b->cause : a->process->pid - b->process->pid;
}

size_t why_sorted_findings(const struct why_report *report, const struct why_finding ***findings)
{
    size_t count = 0;

    *findings = NULL;
    for (size_t i = 0; i < report->count; i++) {
        why_for_each (finding, &report->processes[i], finding) {
            *findings = util_resize(*findings, count + 1, sizeof(const struct why_finding *));
            (*findings)[count++] = finding;
        }
    }
    if (count)
        qsort(*findings, count, sizeof(const struct why_finding *), compare_findings);
    return count;
}

static void judge(struct why_process *process)
{
    why_build_model(process);
    why_judge_events(process);
    why_judge_requests(process);
    why_judge_completions(process);
    process->peers = (struct snapshot_peers){0};
    process->judged = true;
}

/* Judges the first process, and all others that find their peers in the same index. */
static void judge_together(struct why_process *first, const struct why_process *end, bool others)
{
    struct snapshot_index index;

    snapshot_index_load(&index, &first->view, first->pid, others);
    for (struct why_process *each = first; each < end; each++)
        if (!each->judged &&
            (snapshot_peers_of(&each->peers, &index, &each->view, each->pid) || each == first))
            judge(each);
    snapshot_index_free(&index);
}

void why_judge(struct why_process *processes, size_t count, bool others)
{
    for (size_t i = 0; i < count; i++) {
        why_forget_model(&processes[i]);
        processes[i].judged = !processes[i].view.memory;
    }
    for (size_t i = 0; i < count; i++)
        if (!processes[i].judged)
            judge_together(&processes[i], processes + count, others);
}

void why_process_free(struct why_process *process)
{
    why_forget_model(process);
    why_sample_free(&process->before);
    why_sample_free(&process->now);
    util_table_clear(&process->threads.fds);
    snapshot_view_close(&process->view);
}
