/*
 * The writer of a process's snapshot. Any thread may add and remove blocks. Their fields are
 * written directly, with plain stores under whatever guards the object itself.
 *
 * If the file cannot be made or cannot grow, blocks are private memory that no reader sees. Nothing
 * here changes errno or is a cancellation point.
 */
#pragma once

#include <infiniband/verbs.h>
#include <pthread.h>

#include "common/snapshot/layout.h"
#include "common/util/table.h"

enum {
    SNAPSHOT_MAX_CHUNKS = 48
};

/* Its fields are its own. Start it as SNAPSHOT_INITIALIZER; the first block opens the file. */
struct snapshot {
    pthread_mutex_t lock;
    enum snapshot_writer writer;
    int fd;
    uint64_t inode;
    struct snapshot_header *header;
    struct snapshot_chunk {
        char *memory;
        uint32_t first, lines;
    } chunks[SNAPSHOT_MAX_CHUNKS];
    unsigned chunk_count;
    uint32_t next;                 /* the first line that was never used */
    struct util_table free_blocks; /* by size, the first of a list */
    union snapshot_spare {         /* what all get when there is no memory at all */
        struct snapshot_block block;
        struct snapshot_port port;
        struct snapshot_channel channel;
        struct snapshot_cq cq;
        struct snapshot_srq srq;
        struct snapshot_cm_id cm_id;
    } spare;
};

#define SNAPSHOT_INITIALIZER(by)                                    \
    {                                                               \
        .lock = PTHREAD_MUTEX_INITIALIZER, .writer = (by), .fd = -1 \
    }

/* Each returns a zeroed block, and never NULL. Others refer to it by its block.id. */
struct snapshot_port *snapshot_add_port(struct snapshot *snapshot);
struct snapshot_channel *snapshot_add_channel(struct snapshot *snapshot,
                                              enum snapshot_channel_type type, int fd);
struct snapshot_cq *snapshot_add_cq(struct snapshot *snapshot);
struct snapshot_srq *snapshot_add_srq(struct snapshot *snapshot);
struct snapshot_cm_id *snapshot_add_cm_id(struct snapshot *snapshot);

/*
 * The same, with `mask` set and room for util_power_of_two(max_send_wr) requests, whose pages are
 * touched only when they are written. This one returns NULL if there is no memory.
 */
struct snapshot_qp *snapshot_add_qp(struct snapshot *snapshot, uint32_t max_send_wr);

/* Call it once the object's destroy has returned, so that a wait inside that still shows. */
void snapshot_remove(struct snapshot *snapshot, struct snapshot_block *block);

/*
 * The child of a fork must call it before it writes to any block. Those that it holds are then all
 * zeros, private, and safe to write and to remove. The next block opens a new file.
 */
void snapshot_forked(struct snapshot *snapshot);

/* Sets the state and its times. RESET also clears the failure and the path. */
void snapshot_set_state(struct snapshot_qp *qp, enum ibv_qp_state state, uint64_t now);

/* Copies what `mask` names of an ibv_modify_qp, but for the state and path.local. */
void snapshot_set_attributes(struct snapshot_qp *qp, const struct ibv_qp_attr *attr, int mask);

/* Gives the QP a block with these, which must be removed before the QP is. */
void snapshot_add_verdict(struct snapshot *snapshot, struct snapshot_qp *qp, unsigned cause,
                          const char *text);
void snapshot_remove_verdict(struct snapshot *snapshot, struct snapshot_qp *qp);

/* Notes the QP's failure, unless it has one. */
void snapshot_set_failure(struct snapshot_qp *qp, struct snapshot_failure failure);

void snapshot_set_port_down(struct snapshot_port *port, bool down, uint64_t now);

/* Around ibv_get_cq_event, ibv_get_async_event and rdma_get_cm_event. They need no lock. */
static inline void snapshot_wait_begin(struct snapshot_channel *channel)
{
    __atomic_fetch_add(&channel->calls, 1, __ATOMIC_RELAXED);
    __atomic_fetch_add(&channel->waiters, 1, __ATOMIC_RELAXED);
}

static inline void snapshot_wait_end(struct snapshot_channel *channel)
{
    __atomic_fetch_sub(&channel->waiters, 1, __ATOMIC_RELAXED);
}

/* Whether a request takes a receive at the peer. */
static inline bool snapshot_needs_receive(unsigned opcode)
{
    return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM ||
           opcode == IBV_WR_SEND_WITH_INV || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}
