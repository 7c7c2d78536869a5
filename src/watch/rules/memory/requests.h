/* What a request does with the memory that its SGEs name. */
#pragma once

#include "watch/layer/objects.h"
#include "watch/rules/peers.h"

enum rules_use {
    RULES_NO_USE,
    RULES_INLINE, /* read during the post */
    RULES_SOURCE, /* the device reads it */
    RULES_TARGET, /* the device writes it */
};

enum rules_use rules_use_of(const struct watch_request *request);

/* Whether it changes the peer's memory with no receive to say where. */
bool rules_writes_remotely(const struct watch_request *request);

/* The region that holds all of the SGE, or NULL: then the SGE is empty, or the request fails. */
struct watch_mr *rules_region_of(const struct watch_queue *queue, const struct ibv_sge *sge);

/* Where an address of a region of the host's memory lies in the process. */
static inline uintptr_t rules_host_address(const struct watch_mr *mr, uint64_t address)
{
    return mr->address + (address - mr->iova);
}

/* For reports: RULES_REQUEST goes in the format, and RULES_REQUEST_OF among its arguments. */
#define RULES_REQUEST "%s %ju of %s%0*x"
#define RULES_REQUEST_OF(queue, request)                                                      \
    rules_request_name(request), (uintmax_t)(request)->wr_id, (queue)->qp ? "QP 0x" : "SRQ ", \
        (queue)->qp ? 6 : 0, (queue)->qp ? (queue)->qp->number : (queue)->srq->object.number

const char *rules_request_name(const struct watch_request *request);
