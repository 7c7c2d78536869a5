/*
 * The line between the verbs objects and a transport. Verbs checks and maps; a transport moves
 * bytes. All of it runs under the lock of the QP's engine, and mapped memory is valid only while
 * that is held. Verbs holds every lock for its calls, but for `kick` and for a `modify` that a
 * failure brings about.
 */
#pragma once

#include <sys/uio.h>

#include "common/util/log.h"
#include "device/verbs/accommodation.h"
#include "device/verbs/objects.h"

/* What verbs calls. Errors are negative errnos. */
struct verbs_transport {
    enum ibv_transport_type type;
    uint32_t qp_types; /* the bit 1 << type for each type of QP */
    uint32_t opcodes;  /* the bit 1 << opcode for each request, the local ones included */
    /* As on iWARP, the CM moves QPs to RTS, and ibv_modify_qp needs no attributes. */
    bool manages_states;

    /* Sets qp->ibv.qp_num, unique on the device, and qp->transport_state. */
    int (*create)(struct verbs_qp *qp);
    /*
     * qp->state, qp->attr and qp->path hold their new values; `mask` says which attributes were
     * set. An error undoes the change. Going to RESET, SQE or ERR cannot fail, comes before the
     * queues are flushed, and also happens from inside verbs_sq_done, verbs_rq_fail and
     * verbs_qp_fail.
     */
    int (*modify)(struct verbs_qp *qp, enum ibv_qp_state from, int mask);
    void (*destroy)(struct verbs_qp *qp);
    /* There are new send requests. */
    void (*kick)(struct verbs_qp *qp);

    /* The rest may be NULL. */
    /* Brings the attributes that change by themselves, such as PSNs, up to date. */
    void (*query)(struct verbs_qp *qp, struct ibv_qp_attr *attr);
    /* The CM is about to connect the QP. */
    void (*note_cm)(struct verbs_qp *qp);
    int (*attach)(struct verbs_qp *qp, const struct in6_addr *group);
    void (*detach)(struct verbs_qp *qp, const struct in6_addr *group);
    /* A sniffer flow was added to, or taken from, a raw-packet QP. */
    int (*sniff)(struct verbs_qp *qp, bool on);
    /*
     * With XRC: gives the top byte of the process's QP numbers, which no other process on the host
     * gets until the last hold is released. A child after fork holds nothing.
     */
    int (*hold_prefix)(struct verbs_device *device, uint8_t *prefix);
    void (*release_prefix)(struct verbs_device *device);
    /* With XRC: verbs_forward has the result that was pending. */
    void (*resume)(struct verbs_qp *qp);
    /* The device's port_active or its faults have changed. */
    void (*reconsider)(struct verbs_device *device);
    /* In the child after fork: free qp->transport_state and close its descriptors, in silence. */
    void (*forget)(struct verbs_qp *qp);

    /* Whether QPs may run on further engines (lanes.h). Without it they never do. */
    bool (*may_spread)(struct verbs_device *device);
    /* Gets ready for QPs to move to the engine, which has been started. It may refuse. */
    int (*serve)(struct verbs_device *device, struct engine *engine);
    /* qp->engine has changed, to the root or to an engine that `serve` has agreed to. */
    void (*move)(struct verbs_qp *qp);
    /* Some lanes have changed their engine, and `move` has been called for their QPs. */
    void (*lanes_moved)(struct verbs_device *device);
};

/* Counts for a QP, and so for its peer and port: VERBS_COUNT(qp, timeouts, 1). */
#define VERBS_COUNT(qp, field, amount) COUNTERS_ADD((qp)->counters, field, amount)

/* Memory */

struct verbs_iov {
    uint32_t count;
    struct iovec iov[VERBS_MAX_SGE];
};

/*
 * The guarded copies. They return false if the program's memory has gone, having perhaps copied a
 * part. The last bytes that verbs_scatter and verbs_place write are the last to become visible.
 */
bool verbs_place(void *to, const void *from, size_t length);
bool verbs_gather_many(void *to, const struct verbs_iov *from);
bool verbs_scatter_many(const struct verbs_iov *to, const void *from);

static inline bool verbs_gather(void *to, const struct verbs_iov *from)
{
    return UTIL_LIKELY(from->count == 1)
               ? verbs_place(to, from->iov[0].iov_base, from->iov[0].iov_len)
               : verbs_gather_many(to, from);
}

static inline bool verbs_scatter(const struct verbs_iov *to, const void *from)
{
    return UTIL_LIKELY(to->count == 1) ? verbs_place(to->iov[0].iov_base, from, to->iov[0].iov_len)
                                       : verbs_scatter_many(to, from);
}

/* Calls work(argument) under the same guard, for a checksum over mapped memory, say. */
bool verbs_guarded(void (*work)(void *argument), void *argument);

/* The requester */

/*
 * Requests have indexes that run freely. Those from the head up to the tail are outstanding, and
 * those before verbs_sq_started have been handed to the transport.
 */
uint32_t verbs_sq_head(const struct verbs_qp *qp);
uint32_t verbs_sq_started(const struct verbs_qp *qp);
uint32_t verbs_sq_tail(const struct verbs_qp *qp);
struct verbs_wqe *verbs_sq_at(const struct verbs_qp *qp, uint32_t index);

static inline bool verbs_sq_is_empty(const struct verbs_qp *qp)
{
    return verbs_sq_head(qp) == verbs_sq_tail(qp);
}

/*
 * The request at `index` if the transport may work on it, else NULL. The transport keeps its own
 * index, from the head upwards, and may go back; after RESET, SQE and ERR it starts afresh.
 */
struct verbs_wqe *verbs_sq_next(struct verbs_qp *qp, uint32_t index);

static inline bool verbs_wqe_is_local(const struct verbs_wqe *wqe)
{
    return wqe->opcode == IBV_WR_BIND_MW || wqe->opcode == IBV_WR_LOCAL_INV;
}

static inline bool verbs_wqe_is_atomic(const struct verbs_wqe *wqe)
{
    return wqe->opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wqe->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

/* Whether it counts against max_rd_atomic: a Read, an atomic or a Flush. */
static inline bool verbs_wqe_is_rd_atomic(const struct verbs_wqe *wqe)
{
    const uint32_t opcodes = 1U << IBV_WR_RDMA_READ | 1U << IBV_WR_ATOMIC_CMP_AND_SWP |
                             1U << IBV_WR_ATOMIC_FETCH_AND_ADD | 1U << VERBS_WR_FLUSH;

    return opcodes >> wqe->opcode & 1;
}

/*
 * Call once, before the first byte of a request is sent. It checks the length and every local key,
 * and carries out a local request, which is then complete as soon as it is the oldest.
 */
enum ibv_wc_status verbs_sq_begin(struct verbs_qp *qp, struct verbs_wqe *wqe);

/* Maps part of a request's buffers, or of its inline data; offset + length <= wqe->length. */
enum ibv_wc_status verbs_map_send(struct verbs_qp *qp, struct verbs_wqe *wqe, uint32_t offset,
                                  uint32_t length, struct verbs_iov *iov);

/* Completes the oldest request. An error also moves the QP to ERR, or for UC and UD to SQE. */
void verbs_sq_done(struct verbs_qp *qp, enum ibv_wc_status status);

/* The responder */

/* A request has arrived. The first in RTR raises IBV_EVENT_COMM_EST. */
void verbs_qp_note_request(struct verbs_qp *qp);

/* Claims a receive unless one is claimed already. Returns false if none is posted. */
bool verbs_rq_claim(struct verbs_qp *qp);

/*
 * Maps part of the claimed receive; `last` says that the message ends with it. Fails with a local
 * length or protection error.
 */
enum ibv_wc_status verbs_map_recv(struct verbs_qp *qp, uint32_t offset, uint32_t length, bool last,
                                  struct verbs_iov *iov);

/* The LID of the port with this address: 1, but for the ports of a cluster. */
uint16_t verbs_lid_of(const struct in6_addr *address);

/* What arrived for the claimed receive. */
struct verbs_arrival {
    enum ibv_wc_opcode opcode;
    uint32_t length;
    uint32_t flags;     /* enum ibv_wc_flags */
    uint32_t immediate; /* in host order; or the key that was invalidated */
    uint32_t source_qp;
    uint16_t source_lid; /* of a datagram */
    uint8_t service_level;
    bool solicited;
};

void verbs_rq_done(struct verbs_qp *qp, const struct verbs_arrival *arrival);

/*
 * Completes the claimed receive with an error, and fails the QP. A UD QP, which serves every peer,
 * outlives a datagram that is too long.
 */
void verbs_rq_fail(struct verbs_qp *qp, enum ibv_wc_status status);

/* Why a peer's request was refused. Verbs has told --explain. */
enum verbs_refusal {
    VERBS_ALLOWED,
    VERBS_NO_SUCH_KEY,
    VERBS_FOREIGN_KEY, /* another PD's, or a window of another QP */
    VERBS_KEY_LACKS_RIGHT,
    VERBS_OUT_OF_BOUNDS,
    VERBS_ADDRESS_WRAPS,
    VERBS_MEMORY_GONE,
    VERBS_NOT_INVALIDATABLE,
    VERBS_QP_LACKS_RIGHT,
    VERBS_MISALIGNED,
};

/* Maps memory for a peer. `access` is one IBV_ACCESS_REMOTE_ flag. Length 0 needs no valid key. */
enum verbs_refusal verbs_map_remote(struct verbs_qp *qp, uint32_t rkey, uint64_t address,
                                    uint64_t length, unsigned access, void **memory);

/* Maps and places a peer's data. */
enum verbs_refusal verbs_remote_write(struct verbs_qp *qp, uint32_t rkey, uint64_t address,
                                      const void *data, uint32_t length);

/* An atomic operation on 8 bytes. The masks are RFC 7306's; leave them 0 for the plain kind. */
struct verbs_atomic {
    bool compare_swap;
    uint64_t swap_add, compare;
    uint64_t add_boundaries; /* the top bit of each field, beyond which no carry goes */
    uint64_t compare_ignores, swap_keeps;
};

enum verbs_refusal verbs_remote_atomic(struct verbs_qp *qp, uint32_t rkey, uint64_t address,
                                       const struct verbs_atomic *atomic, uint64_t *original);

/* A Flush, with the fields of its FETH. A persistent one waits for the disk. */
enum verbs_refusal verbs_remote_flush(struct verbs_qp *qp, uint32_t rkey, uint64_t address,
                                      uint64_t length, uint8_t placement, uint8_t selectivity);

/* Whether the device's profile has what a peer's request needs. If not, it tells --explain. */
bool verbs_serves(struct verbs_qp *qp, enum profile_feature feature);

/* For a Send with Invalidate. */
enum verbs_refusal verbs_remote_invalidate(struct verbs_qp *qp, uint32_t rkey);

/* Points an XRC receive QP at the SRQ that a request names. Returns false if there is none. */
bool verbs_xrc_select(struct verbs_qp *qp, uint32_t srq_number);

/* verbs_map_remote for a Read's response, in the PD of the SRQ that its request named. */
enum verbs_refusal verbs_xrc_map_read(struct verbs_qp *qp, uint32_t srq_number, uint32_t rkey,
                                      uint64_t address, uint32_t length, void **memory);

/* Completion queues. `cq` may be NULL, as in a QP that lacks one. */

bool verbs_cq_has_entries(struct ibv_cq *cq);
/* Whether the program has asked for an event, and so may be asleep. */
bool verbs_cq_is_armed(struct ibv_cq *cq);
/* Whether a successful completion of the QP is among the newest that wait in either of its CQs. */
bool verbs_qp_has_unpolled_success(const struct verbs_qp *qp);

/* Either side */

#define VERBS_NO_EVENT ((enum ibv_event_type) - 1)

/* Moves the QP to ERR, flushes its queues, and raises `event` unless that is VERBS_NO_EVENT. */
void verbs_qp_fail(struct verbs_qp *qp, enum ibv_event_type event);

/* For a transport that manages states: the connection is up, so the QP is in RTS. */
void verbs_qp_connected(struct verbs_qp *qp, const struct verbena_route *path,
                        uint8_t max_rd_atomic, uint8_t max_dest_rd_atomic);

/* Raises an asynchronous event about the QP. */
void verbs_qp_event(struct verbs_qp *qp, enum ibv_event_type event);

/*
 * The one way to give the reason for a failed request, at the check that found it. They print it
 * under --explain and return `status`; the completion is still the caller's to make.
 */
enum ibv_wc_status verbs_send_failed(const struct verbs_qp *qp, const struct verbs_wqe *wqe,
                                     enum ibv_wc_status status, const char *format, ...) UTIL_COLD
    UTIL_PRINTF(4, 5);
enum ibv_wc_status verbs_recv_failed(const struct verbs_qp *qp, enum ibv_wc_status status,
                                     const char *format, ...) UTIL_COLD UTIL_PRINTF(3, 4);

/* The same for a guarded copy that returned false. Both return a local protection error. */
enum ibv_wc_status verbs_send_memory_gone(const struct verbs_qp *qp,
                                          const struct verbs_wqe *wqe) UTIL_COLD;
enum ibv_wc_status verbs_recv_memory_gone(const struct verbs_qp *qp) UTIL_COLD;

/* Tells --explain something about a QP. A QP says only so much, however much a peer sends. */
void verbs_qp_explain(struct verbs_qp *qp, const char *format, ...) UTIL_COLD UTIL_PRINTF(2, 3);
