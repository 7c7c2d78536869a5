/*
 * The writer of a process's journal: shared memory that the collector of `trace` or `check` holds
 * too, so that all that is written survives the process. The process keeps no descriptor for it.
 *
 * Nothing here waits for the collector, allocates, changes errno or is a cancellation point. What
 * finds no room is counted. Any thread may call anything, except where a comment says otherwise,
 * and every call does nothing while the journal is not open. A zeroed journal is not open.
 */
#pragma once

#include <pthread.h>

#include "watch/journal/layout.h"

struct journal {
    struct journal_layout *memory; /* NULL unless it is open */
    unsigned wishes;               /* enum journal_wish */

    /* The rest is the writer's own. */
    pthread_mutex_t lock;
    bool tried;
    uint64_t last_id, closed_reused;
    size_t slot_bytes_ready;
};

/*
 * Hands a journal to the collector, if the environment names one; if that fails, it prints why.
 * Only the first call does anything. Call it when the process first opens a device or a CM channel,
 * and before other threads use the journal. Returns whether it is open.
 */
bool journal_open(struct journal *journal);

/* Tells the collector that the environment names, if any, that another will watch `command`. */
void journal_decline(const char *command);

/* For the child after fork. Inherited QPs and findings stay safe to use. It can be opened afresh.
 */
void journal_forget(struct journal *journal);

/* An atomic add, so not for each request. */
void journal_add(struct journal *journal, enum journal_total total, uint64_t amount);

static inline bool journal_wants(const struct journal *journal, enum journal_wish wish)
{
    return journal->wishes & wish;
}

/* Under JOURNAL_WANT_CALLS, records a call that began at `start` and has just returned. */
void journal_call(struct journal *journal, uint64_t start, const char *text);

/* A QP's place in the journal, which the caller embeds. A zeroed one records nothing. */
struct journal_qp {
    struct journal_statistics *statistics; /* or NULL */
    struct journal *journal;
    struct journal_layout *memory; /* the journal's, unless the QP is inherited */
    uint32_t receive_header;       /* bytes of each receive that are not the message's */
    struct journal_cursor {
        struct journal_block *block;
        bool wanted;
    } timeline[2]; /* for the send queue and the receive queue */
};

/* No other call on the QP may run beside these two. */
void journal_qp_open(struct journal *journal, struct journal_qp *qp,
                     const struct journal_qp_info *info);
void journal_qp_close(struct journal_qp *qp);

/*
 * After its attributes or addresses have changed. To keep the peers of a QP that is reset and
 * connected again apart, close it and open it instead.
 */
void journal_qp_describe(struct journal_qp *qp, const struct journal_qp_info *info);

/* The program has read an asynchronous event of the QP. An error is told as a failure. */
void journal_qp_event(struct journal_qp *qp, enum ibv_event_type event);

#include "watch/journal/requests.h"
