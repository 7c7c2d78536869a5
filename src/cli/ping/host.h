/* One end's verbs objects. Functions that return an int give 0 or a negative errno. */
#pragma once

#include <rdma/rdma_cma.h>

#include "cli/ping/protocol.h"

#define PING_MAX_QUEUES 128
#define PING_QUEUE_DEPTH 32

/* A QP with all that it needs: UD for a port, or RC for one iWARP path. No peer has any access. */
struct ping_queue {
    struct ibv_context *context;
    struct rdma_cm_id *id; /* iWARP only */
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *send_cq, *receive_cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    struct ping_slot *slots;
    unsigned posted_sends, finished_sends;
};

struct ping_host {
    struct ping_gids gids;
    struct ping_queue *gid_queues[PING_MAX_GIDS]; /* NULL on iWARP, and after an error */
    struct ping_queue queues[PING_MAX_QUEUES];
    unsigned queue_count;
    struct ibv_context *contexts[PING_MAX_QUEUES];
    unsigned context_count;
};

/* Where probes go. */
struct ping_target {
    struct ping_queue *queue;
    struct ibv_ah *ah; /* NULL on iWARP; its owner destroys it before the host is closed */
    uint32_t qpn;
};

struct ping_arrival {
    struct ping_queue *queue;
    struct ping_probe probe;
    unsigned size;
    uint16_t lid;
    bool has_grh;
    uint8_t grh[sizeof(struct ibv_grh)];
};

/* host.c. Lists the GIDs of every port, and gives each port a queue. `host` is zeroed. */
int ping_host_open(struct ping_host *host);
void ping_host_close(struct ping_host *host);

/* Makes the address handle from the host's GID number `gid`. It may wait for ARP. */
int ping_target_open(struct ping_target *target, const struct ping_host *host, unsigned gid,
                     const struct in6_addr *address, uint16_t lid, unsigned dscp);

/* Whether an arrival came from `address` or, on InfiniBand, from `lid`. */
bool ping_came_from(const struct ping_arrival *arrival, enum ping_kind kind,
                    const struct in6_addr *address, uint16_t lid);
uint32_t ping_arrival_dscp(const struct ping_arrival *arrival, const struct ping_gid *gid);

/* queue.c. Opens the host's next queue: on a port of `context`, or on `id`, which it takes over. */
int ping_queue_add(struct ping_host *host, struct ibv_context *context, uint8_t port,
                   struct rdma_cm_id *id);
void ping_queue_remove_last(struct ping_host *host);
int ping_send_probe(const struct ping_target *target, const struct ping_probe *probe,
                    unsigned size);

/* Waits for a probe. With none, it gives -EAGAIN once `fd` is readable, or -ETIMEDOUT. */
int ping_receive_probe(struct ping_host *host, int fd, uint64_t deadline,
                       struct ping_arrival *arrival);

/* iwarp.c. Gives the iWARP device that has `address`, or NULL. */
struct ibv_device *ping_iwarp_device(const struct in6_addr *address);

/* The other three add a queue to the host, or make a listener, which ping_iwarp_close ends. */
int ping_iwarp_listen(const struct in6_addr *address, struct rdma_cm_id **listener);
int ping_iwarp_accept(struct ping_host *host, struct rdma_cm_id *listener, uint64_t token);
int ping_iwarp_connect(struct ping_host *host, const struct in6_addr *from,
                       const struct in6_addr *to, uint16_t port, uint64_t token);
void ping_iwarp_close(struct rdma_cm_id *id);
