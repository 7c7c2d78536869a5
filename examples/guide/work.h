/* Registering memory, posting work and waiting for it, as the guide's third chapter explains. */
#pragma once

#include "end.h"

static inline struct ibv_mr *register_memory(struct end *end, void *memory, size_t length,
                                             unsigned access)
{
    struct ibv_mr *mr = ibv_reg_mr(end->pd, memory, length, access);

    check(mr, "ibv_reg_mr");
    return mr;
}

/* Names some bytes inside a region. */
static inline struct ibv_sge piece(const struct ibv_mr *mr, const void *start, size_t length)
{
    return (struct ibv_sge){.addr = (uintptr_t)start, .length = length, .lkey = mr->lkey};
}

static inline void post_receive(struct end *end, uint64_t id, struct ibv_sge sge)
{
    struct ibv_recv_wr wr = {.wr_id = id, .sg_list = &sge, .num_sge = 1}, *bad;

    check_verb(ibv_post_recv(end->id->qp, &wr, &bad), "ibv_post_recv");
}

/* The request and its list are copied. The bytes that they name are not. */
static inline void post(struct end *end, struct ibv_send_wr wr, struct ibv_sge sge)
{
    struct ibv_send_wr *bad;

    wr.sg_list = &sge;
    wr.num_sge = 1;
    check_verb(ibv_post_send(end->id->qp, &wr, &bad), "ibv_post_send");
}

/* Polls once a millisecond. If the peer has left, disconnecting flushes what is still posted. */
static inline struct ibv_wc next_completion(struct end *end)
{
    struct pollfd cm = {.fd = end->events->fd, .events = POLLIN};
    struct ibv_wc wc;

    for (int waited = 0; waited < TIMEOUT_MS; waited++) {
        int count = ibv_poll_cq(end->cq, 1, &wc);

        check(count >= 0, "ibv_poll_cq");
        if (count)
            return wc;
        if (cm.revents)
            disconnect(end);
        poll(&cm, !cm.revents, 1);
    }
    errx(1, "nothing completed in %d s", TIMEOUT_MS / 1000);
}

static inline struct ibv_wc next_success(struct end *end)
{
    struct ibv_wc wc = next_completion(end);

    check_status(&wc);
    return wc;
}

/* Posts one request, and waits until it has succeeded. */
static inline void perform(struct end *end, struct ibv_send_wr wr, struct ibv_sge sge)
{
    wr.send_flags |= IBV_SEND_SIGNALED;
    post(end, wr, sge);
    next_success(end);
}

/* What a peer must know to reach a region, in network byte order. */
struct offer {
    uint64_t address;
    uint32_t rkey, length;
};

static inline void accept_with_offer(struct end *end, const struct ibv_mr *mr)
{
    struct offer offer = {htobe64((uintptr_t)mr->addr), htobe32(mr->rkey), htobe32(mr->length)};

    establish(end, &offer, sizeof(offer));
}

/* Returns the server's offer in host byte order. */
static inline struct offer connect_for_offer(struct end *end)
{
    struct offer offer;

    establish(end, NULL, 0);
    memcpy(&offer, end->peer_data, sizeof(offer));
    return (struct offer){be64toh(offer.address), be32toh(offer.rkey), be32toh(offer.length)};
}
