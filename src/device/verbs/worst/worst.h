/*
 * The worst legal device: see docs/worst-device.md. Each hook is called only for an object whose
 * `worst` is set, and unless it says otherwise needs the lock. All its QPs run on one engine.
 */
#pragma once

#include "device/verbs/cq.h"
#include "device/verbs/transport.h"

/* The bits in which a region's lkey differs from its rkey: a pattern that no slip produces. */
#define WORST_LKEY_BITS 0x6bU

struct worst_data;

struct worst_qp {
    struct verbs_qp *qp;
    uint64_t random;

    /* doorbell.c */
    struct util_list node; /* in its device's `waiting` */
    struct engine_timer at_latest;
    pthread_t poster;
    clockid_t poster_clock;
    pid_t poster_id;
    uint32_t polls_to_wait, extensions;
    uint64_t patience, cpu_time; /* the poster's, when the wait was first extended */

    /* withhold.c: the data of the receive, and of the Read or atomic, that is under way. */
    struct worst_data *receive, *response;

    /* peer.c */
    struct engine_timer answer;
    bool answering;
    uint32_t answers, writes;
};

/* life.c */

int worst_create_qp(struct verbs_qp *qp);
void worst_free_qp(struct verbs_qp *qp);
/* The QP is about to enter the state. */
void worst_enter(struct verbs_qp *qp, enum ibv_qp_state state);
/* It is about to be cut off from its transport. */
void worst_orphan(struct verbs_qp *qp, bool forked);
int worst_create_cq(struct verbs_cq *cq, const struct verbs_device *device);
/* The CQ shows all that it withholds first. */
void worst_free_cq(struct verbs_cq *cq);
/* The region is about to go, or to change. Any device may call it. */
void worst_release_mr(struct verbs_mr *mr);

/* doorbell.c */

/* Requests have been posted, and the transport is not to know yet. */
void worst_posted(struct verbs_qp *qp);
/* Hands the transport every request that has been posted. */
void worst_ring(struct verbs_qp *qp);
/* The same for each of its QPs, and sends what that has staged. */
void worst_ring_device(struct verbs_device *device);

/* withhold.c */

/* These follow a mapping that succeeded, and may point `iov` at the device's own memory. */
enum ibv_wc_status worst_map_send(struct verbs_qp *qp, struct verbs_wqe *wqe, uint32_t offset,
                                  uint32_t length, struct verbs_iov *iov);
enum ibv_wc_status worst_map_recv(struct verbs_qp *qp, uint32_t offset, uint32_t length,
                                  struct verbs_iov *iov);

/* These come before the completion. `has_data` is false if it fails, or is a Write's. */
void worst_send_done(struct verbs_qp *qp, const struct verbs_wqe *wqe, bool has_data);
void worst_recv_done(struct verbs_qp *qp, bool has_data);

/* stage.c */

/* Places all that the CQ withholds. `cq` may be NULL. */
void worst_show_all(struct verbs_cq *cq);

/* poll.c. These take the lock. */

/* Stands in for verbs_cq_poll. */
int worst_poll(struct verbs_cq *cq, int count, struct ibv_wc *wc, uint64_t *stamp);
void worst_before_arming(struct verbs_cq *cq);

/* peer.c */

/* Follows a peer's access that its key allows. */
enum verbs_refusal worst_map_remote(struct verbs_qp *qp, uint32_t rkey, void *memory,
                                    uint64_t length, unsigned access);
/* Stands in for verbs_place. */
bool worst_place_write(struct verbs_qp *qp, char *to, const char *from, uint32_t length);
/* Whether Reads are to be answered later, when the transport's `resume` is called. */
bool worst_delays_responses(struct verbs_qp *qp);
