/* Shared by the cases of the rules about memory. */
#pragma once

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cases.h"

enum {
    PAGE = 65536, /* a multiple of any host's */
    SIGNALED = IBV_SEND_SIGNALED,
};

static inline char *map_at(void *address, size_t size)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0);
    char *memory = mmap(address, size, PROT_READ | PROT_WRITE, flags, -1, 0);

    check(memory != MAP_FAILED, "mmap");
    return memory;
}

static inline struct ibv_mr *mapped_region(struct end *end, size_t size)
{
    return register_memory(end, map_at(NULL, size), size);
}

static inline struct ibv_mr *heap_region(struct end *end, size_t size)
{
    void *block = calloc(1, size);

    check(block, "calloc");
    return register_memory(end, block, size);
}

static inline void deregister(struct ibv_mr *mr)
{
    check_verb(ibv_dereg_mr(mr), "ibv_dereg_mr");
}

static inline void change_rights(struct ibv_mr *mr)
{
    check(!ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE),
          "ibv_rereg_mr");
}

static inline void move_to(struct end *end, enum ibv_qp_state state)
{
    check_verb(ibv_modify_qp(end->qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE),
               "ibv_modify_qp");
}

static inline void write_and_wait(struct end *end, struct ibv_sge sge)
{
    post(end, IBV_WR_RDMA_WRITE, sge, SIGNALED);
    next_success(end);
}

/* `b` takes a message, and sends one that `a` takes. Both use the ends of their buffers. */
static inline void expect_reply(struct pair *pair)
{
    post_receive(&pair->a, bytes(pair->a.mr, BUFFER_SIZE - 128, 128));
    post_receive(&pair->b, bytes(pair->b.mr, BUFFER_SIZE - 128, 128));
}

static inline void reply(struct pair *pair)
{
    next_success(&pair->b);
    post(&pair->b, IBV_WR_SEND, bytes(pair->b.mr, 0, 8), SIGNALED);
    next_success(&pair->b);
    next_success(&pair->a);
}

static inline void await_byte(const char *byte, char value)
{
    time_t limit = time(NULL) + PATIENCE_S;

    while (*(const volatile char *)byte != value) {
        if (time(NULL) > limit)
            errx(1, "the peer's Write did not come in %d s", PATIENCE_S);
        usleep(100);
    }
}
