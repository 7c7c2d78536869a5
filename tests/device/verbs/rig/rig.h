/*
 * What the test programs share. It uses plain verbs alone, and librdmacm on iWARP.
 *
 * Every helper either succeeds or calls rig_fail. Objects that the helpers make are destroyed, last
 * first, by rig_release_all, or earlier by rig_release.
 */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/base.h"
#include "common/util/clock.h"
#include "common/util/random.h"
#include "harness/check.h"

#define RIG_PATIENCE (60 * UTIL_SECOND)
#define RIG_QKEY 0x11223344U
#define RIG_GRH 40U
#define RIG_REMOTE (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define RIG_ACCESS (IBV_ACCESS_LOCAL_WRITE | RIG_REMOTE)

/* ---- Failing ---- */

/* Fails as CHECK does, at the place that HERE last noted. */
_Noreturn void rig_fail(const char *format, ...) UTIL_PRINTF(1, 2);
extern _Thread_local const char *rig_file;
extern _Thread_local int rig_line;

#define HERE(call) (rig_file = __FILE__, rig_line = __LINE__, call)
#define EQUAL(got, wanted) rig_equal((uint64_t)(got), (uint64_t)(wanted), #got, __FILE__, __LINE__)
#define OK(call) EQUAL(call, 0)
/* For a call that returns an object. */
#define MADE(call)                                  \
    ({                                              \
        __auto_type made = (call);                  \
        if (!made)                                  \
            HERE(rig_fail("%s failed: %m", #call)); \
        made;                                       \
    })
#define REFUSED(call, error) (errno = 0, CHECK(!(call)), EQUAL(errno, error))

void rig_equal(uint64_t got, uint64_t wanted, const char *text, const char *file, int line);

/* ---- The device and its objects ---- */

struct rig {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr device;
    struct ibv_port_attr port;
    union ibv_gid gid;
    int gid_index;
    uint32_t mtu; /* the port's, in bytes */
    bool iwarp;
};

extern struct rig rig;

/* Opens the first device, with the first RoCEv2 GID for `address`, or GID 1 if that is NULL.
 * An iWARP device has only GID 0. */
void rig_open(const char *address);
void rig_close(void);
union ibv_gid rig_parse_gid(const char *address);
/* The threads that Verbena's device has in this process. */
unsigned rig_count_engines(void);

/* Hands an object to the rig, and returns it. `destroy` returns 0. */
void *rig_keep(void *object, int (*destroy)(void *));
#define KEEP(call, destroy) \
    ((__typeof__(call))rig_keep(MADE(call), (int (*)(void *))(void (*)(void))(destroy)))
void rig_release(void *object);
void rig_release_all(void);

/* Fresh pages, zeroed. */
uint8_t *rig_pages(size_t length);
struct ibv_pd *rig_pd(void);
struct ibv_mr *rig_mr(struct ibv_pd *pd, void *address, size_t length, unsigned access);
struct ibv_cq *rig_cq(int entries, struct ibv_comp_channel *channel);
struct ibv_comp_channel *rig_channel(void);
struct ibv_srq *rig_srq(struct ibv_pd *pd, uint32_t depth);
struct ibv_ah_attr rig_route(union ibv_gid gid);
struct ibv_ah *rig_ah(union ibv_gid gid);

/* ---- Seeded data ---- */

void rig_fill(void *memory, size_t length, uint64_t seed);
void rig_same(const void *got, const void *wanted, size_t length);
void rig_zero(const void *memory, size_t length);
#define SAME(got, wanted, length) HERE(rig_same(got, wanted, length))
#define ZERO(memory, length) HERE(rig_zero(memory, length))

/* ---- One end of a connection: a QP with its CQs and a registered buffer ---- */

struct setup {
    enum ibv_qp_type type;
    uint32_t depth, sges, inline_bytes;
    size_t size;
    bool signal_all;
    uint64_t send_ops; /* if not 0, the QP has the ibv_wr_* interface */
    struct ibv_pd *pd;
    struct ibv_cq *send_cq, *recv_cq;
    struct ibv_srq *srq;
    struct ibv_xrcd *xrcd;
    unsigned access;
    uint32_t psn;
    enum ibv_mtu mtu; /* 0 is the port's */
    uint8_t timeout, retries, rnr_retries, rnr_timer, reads;
};

/* The defaults allow for a stall of eight seconds, so that a busy machine breaks no connection. */
#define SETUP(...)                        \
    ((struct setup){.type = IBV_QPT_RC,   \
                    .depth = 32,          \
                    .sges = 4,            \
                    .inline_bytes = 64,   \
                    .size = 65536,        \
                    .access = RIG_REMOTE, \
                    .psn = 0x123456,      \
                    .timeout = 18,        \
                    .retries = 7,         \
                    .rnr_retries = 7,     \
                    .rnr_timer = 12,      \
                    .reads = 4,           \
                    __VA_ARGS__})

/* What a peer needs to know of an end. */
struct card {
    union ibv_gid gid;
    uint64_t address;
    uint32_t qp, psn, rkey, mtu;
};

struct end {
    struct setup setup;
    struct ibv_qp_cap cap;
    struct ibv_qp *qp;
    struct ibv_qp_ex *ex;
    struct ibv_cq *send_cq, *recv_cq;
    uint8_t *data;
    struct ibv_mr *mr;
    struct ibv_ah *ah;
    struct card peer;
};

/* The QP is in Reset and the buffer is zeroed. */
struct end *rig_end(struct setup setup);
struct card rig_card(const struct end *end);
/* Fills in the step up to INIT, RTR or RTS, and returns the attributes that it requires. */
int rig_transition(const struct end *end, enum ibv_qp_state state, struct ibv_qp_attr *attr);
/* Steps up from the present state to `state`. */
void rig_raise(struct end *end, enum ibv_qp_state state);
/* A transition that needs no other attribute. */
int rig_move(struct end *end, enum ibv_qp_state state);
enum ibv_qp_state rig_state(const struct end *end);
void rig_connect(struct end *end, struct card peer);
/* Connects two ends of this process: by hand, or on iWARP through the CM, with `a` as initiator. */
void rig_join(struct end *a, struct end *b);
void rig_join_by_cm(struct end *a, struct end *b);
/* Makes a listener on loopback, and returns an id whose route to it is resolved. */
struct rdma_cm_id *rig_cm_resolve(struct rdma_cm_id **listener);
/* Returns the id that the event is about. */
struct rdma_cm_id *rig_cm_expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type);

struct pair {
    struct end *a, *b;
};

/* Two connected ends, with seeded data in a's buffer. */
struct pair rig_pair(struct setup a, struct setup b);
#define PAIR(...) rig_pair(SETUP(__VA_ARGS__), SETUP(__VA_ARGS__))

/* ---- Work requests. What is left 0 refers to the end's buffer and to its peer's. ---- */

struct work {
    enum ibv_wr_opcode op;
    uint64_t id;
    uint32_t length;
    size_t local, remote; /* offsets */
    struct ibv_mr *mr;    /* another local region */
    struct ibv_sge *list;
    int count;
    uint64_t address;
    uint32_t rkey, qkey, srq;
    unsigned flags;
    bool unsignalled;
    uint32_t imm, invalidate;
    uint64_t operand, swap;
};

struct ibv_sge rig_piece(const struct ibv_mr *mr, size_t offset, uint32_t length);
/* These return what the verb returns. A receive goes to the end's SRQ if it has one. */
int rig_send(struct end *end, struct work work);
int rig_receive(struct end *end, struct work work);
#define TRY_POST(end, opcode, ...) rig_send(end, (struct work){.op = IBV_WR_##opcode, __VA_ARGS__})
#define TRY_RECEIVE(end, ...) rig_receive(end, (struct work){__VA_ARGS__})
#define POST(...) OK(TRY_POST(__VA_ARGS__))
#define RECEIVE(...) OK(TRY_RECEIVE(__VA_ARGS__))

/* ---- Waiting, always with a limit ---- */

struct ibv_wc rig_next(struct ibv_cq *cq);
struct ibv_wc rig_expect(struct ibv_cq *cq, uint64_t id, enum ibv_wc_status status);
void rig_expect_state(const struct end *end, enum ibv_qp_state state);
/* Takes that event for that CQ, QP or SRQ, and leaves others for later. */
void rig_expect_event(enum ibv_event_type type, const void *object);
bool rig_has_event(enum ibv_event_type type, const void *object);
void rig_forget_events(void);
bool rig_readable(int descriptor, uint64_t patience);
/*
 * For a check that something does not happen. Makes round trips on a marker pair, whose packets
 * queue behind those of earlier posts and of their answers. On iWARP no two QPs share a queue.
 */
void rig_settle(void);
/*
 * Returns once the peer has placed all that `end` has completed. On iWARP a completion does not say
 * so, but the answer to a later Read does (RFC 5040, section 5.5). The send CQ must be empty.
 */
void rig_await_placement(struct end *end);

#define SENT(end, id, status) HERE(rig_expect((end)->send_cq, id, IBV_WC_##status))
#define RECEIVED(end, id, status) HERE(rig_expect((end)->recv_cq, id, IBV_WC_##status))
#define PLACED(end) HERE(rig_await_placement(end))
#define EMPTY(cq) EQUAL(ibv_poll_cq(cq, 1, &(struct ibv_wc){0}), 0)
#define STATE(end, state) HERE(rig_expect_state(end, IBV_QPS_##state))
#define EVENT(type, object) HERE(rig_expect_event(IBV_EVENT_##type, object))
#define NO_EVENT(type, object) CHECK(!rig_has_event(IBV_EVENT_##type, object))

/* Sends `length` bytes from the start of a's buffer to the start of b's, and compares them. */
void rig_exchange(struct end *a, struct end *b, uint32_t length);

/* ---- The TCP connection over which two processes trade cards ---- */

int rig_listen(const char *address, const char *port);
int rig_accept(int listener);
int rig_dial(const char *address, const char *port);
/* Sends `size` bytes, and replaces them with the peer's. */
void rig_trade(int control, void *data, size_t size);
void rig_meet(int control);
void rig_connect_over(int control, struct end *end);
