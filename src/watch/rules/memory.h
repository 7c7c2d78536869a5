/* What Verbena's device tells the rules about memory. It may call each with its locks held. */
#pragma once

#include "common/notice/notice.h"
#include "watch/rules/rule.h"

/* The worst device is about to copy to or from these bytes. `qp` may be NULL. */
void rules_device_touching(struct ibv_qp *qp, const void *address, size_t length,
                           enum notice_touch how);

/*
 * The peer of `qp`, which may be NULL, has used bytes of the region whose memory has gone. `posted`
 * is NULL unless that peer is in this process.
 */
void rules_stale_region_used_by_peer(struct ibv_qp *qp, struct ibv_mr *mr, uint64_t address,
                                     uint64_t length, const struct rules_stack *posted);

/* In the handler of a fault that ends the process. */
void rules_crashing(void);

bool rules_under_valgrind(void);
