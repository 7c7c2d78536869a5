/* An observer that ends the program if the layer breaks its contract, and keeps a log for tests. */
#pragma once

#include <infiniband/verbs.h>

struct watch;
struct watch_cq;

/* How requests have ended since the last call: "1 implied, 2 done". A receive's wr_id has an r. */
const char *audit_log(void);

/* The layer's own functions are hidden. */
const struct watch *audit_watch(void);
void *audit_find(const void *handle);
void *audit_find_mr(struct ibv_context *context, uint32_t key, int remote);
int audit_look(struct ibv_cq *cq, struct ibv_wc *first, int most);
int audit_waits(void);
