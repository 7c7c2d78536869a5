/* Cases for other allocators, AddressSanitizer and Valgrind. */
#include <dlfcn.h>
#include <malloc.h>

#include "watch/rules/buffers.h"

static _Thread_local volatile char sink;

LEGAL(frees, "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = heap_region(&pair.a, 100);
    post_receive(&pair.a, bytes(mr, 90, 10));
    free(mr->addr); /* frees */
    deregister(mr);
    close_pair(&pair);
}

/* C++'s new and sized delete, from whichever library is preloaded. */
LEGAL(deletes, "")
{
    void *(*new)(size_t) = dlsym(RTLD_DEFAULT, "_Znwm");
    void (*delete)(void *, size_t) = dlsym(RTLD_DEFAULT, "_ZdlPvm");
    struct pair pair = {0};

    check(new &&delete, "dlsym");
    connect_pair(&pair);
    struct ibv_mr *mr = register_memory(&pair.a, new (100), 100);
    post_receive(&pair.a, bytes(mr, 90, 10));
    delete (mr->addr, 100); /* deletes */
    deregister(mr);
    close_pair(&pair);
}

LEGAL(reads_a_receive, "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    post_receive(&pair.a, bytes(pair.a.mr, 0, 64));
    sink = pair.a.buffer[8]; /* reads_a_receive */
    close_pair(&pair);
}

LEGAL(writes_a_read, "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    post(&pair.a, IBV_WR_RDMA_READ, bytes(pair.a.mr, 0, 64), SIGNALED);
    pair.a.buffer[63] = 1; /* writes_a_read */
    next_success(&pair.a);
    close_pair(&pair);
}

static void touch(char *memory, size_t length)
{
    for (size_t i = 0; i < length; i++)
        if (memory[i]++)
            sink = 0;
}

/* Everything that a program may do with a buffer which is or was posted. */
LEGAL(behaves, "")
{
    struct pair pair = {.a.inline_size = 16};
    struct end *a = &pair.a, *b = &pair.b;

    connect_pair(&pair);
    post_receive(b, bytes(b->mr, 3, 9001));
    touch(b->buffer, 3);
    touch(b->buffer + 9004, 5);
    post(a, IBV_WR_SEND, bytes(a->mr, 0, 9000), SIGNALED);
    next_success(a);
    next_success(b);
    touch(b->buffer, BUFFER_SIZE);

    post(a, IBV_WR_RDMA_READ, bytes(a->mr, 0, 5000), 0);
    post(a, IBV_WR_RDMA_WRITE, bytes(a->mr, 0, 5000), IBV_SEND_FENCE | SIGNALED);
    next_success(a);
    touch(a->buffer, BUFFER_SIZE);

    /* The peer reads and writes what is posted. */
    for (int read = 0; read < 2; read++) {
        post_receive(b, bytes(b->mr, 0, 64));
        post(a, read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, bytes(a->mr, 0, 64), SIGNALED);
        next_success(a);
        post(a, IBV_WR_SEND, bytes(a->mr, 0, 64), SIGNALED);
        next_success(a);
        next_success(b);
    }

    /* One buffer for many receives, and one for a receive and a Send. */
    for (int i = 0; i < 3; i++)
        post_receive(b, bytes(b->mr, 0, 64));
    post_receive(a, bytes(a->mr, 0, 64));
    post(a, IBV_WR_SEND, bytes(a->mr, 0, 16), IBV_SEND_INLINE | SIGNALED);
    next_success(a);
    next_success(b);
    touch(b->buffer, 64);

    post_receive(a, bytes(a->mr, 128, 64));
    deregister(register_memory(a, a->buffer + 128, 64));
    post_receive(a, bytes(a->mr, 256, 64));
    destroy_qp(a);
    touch(a->buffer, BUFFER_SIZE);
    close_pair(&pair);
}

/* A stale region, unless the heap is kept from shrinking, as under `verbena run`. */
LEGAL(shrinks_the_heap, "")
{
    enum {
        SIZE = 4 << 20
    };
    struct pair pair = {0};

    connect_pair(&pair);
    mallopt(M_MMAP_THRESHOLD, 2 * SIZE);
    /* What the registration allocates is to lie below the block. */
    void *volatile room = malloc(SIZE / 4);
    char *block = calloc(1, SIZE);
    free(room);
    struct ibv_sge sge = bytes(register_memory(&pair.a, block + SIZE / 2, 64), 0, 64);
    free(block);
    write_and_wait(&pair.a, sge);
}
