/* One end of the demo's connection. Each end is a process, so a failure says why and ends it. */
#pragma once

#include <rdma/rdma_verbs.h>

#include "cli/demo/demo.h"

/* The server answers each but the last with the same message. */
struct demo_message {
    enum {
        DEMO_PING,
        DEMO_CHECK, /* compare your region with this round's data */
        DEMO_DONE,
    } kind;
    uint32_t round;
};

/* The server's private data. */
struct demo_region {
    uint64_t address;
    uint32_t key;
};

struct demo_link {
    const struct demo_plan *plan;
    struct rdma_cm_id *id;
    struct demo_message inbox;
    size_t size;      /* of a round, and of `region` */
    uint8_t *pattern; /* the same at both ends; see demo_round_data */
    uint8_t *region;  /* what the client writes to, or reads into */
    struct ibv_mr *inbox_mr, *pattern_mr, *region_mr;
};

/* Ends the process, with errno's text, unless `done`. */
void demo_require(bool done, const char *what);

/* Makes an id that will have a QP: a listener's, or one whose route to `port` is resolved. */
struct rdma_cm_id *demo_endpoint(const struct demo_plan *plan, uint16_t port, bool passive);

/* Registers the memory and posts the first receive. */
void demo_link_open(struct demo_link *link, const struct demo_plan *plan, struct rdma_cm_id *id);
void demo_link_close(struct demo_link *link);

/* Each round's data starts at another place in the pattern. */
uint8_t *demo_round_data(const struct demo_link *link, uint32_t round);
void demo_check_region(const struct demo_link *link, uint32_t round);

/* Waits for one successful completion. */
void demo_complete(struct ibv_cq *cq);
void demo_send(struct demo_link *link, struct demo_message message);
struct demo_message demo_receive(struct demo_link *link);

/* The server writes its port to `port_fd` once it listens. */
void demo_serve(const struct demo_plan *plan, int port_fd);
void demo_measure(const struct demo_plan *plan, uint16_t port, struct demo_result *result);
