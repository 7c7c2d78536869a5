/* buffer-freed and stale-region. */
#include <malloc.h>
#include <sys/shm.h>
#include <sys/wait.h>

#include "buffers.h"

static struct ibv_mr *segment_region(struct end *end)
{
    int id = shmget(IPC_PRIVATE, PAGE, 0600);

    check(id >= 0, "shmget");
    void *memory = shmat(id, NULL, 0);
    check(memory != (void *)-1 && !shmctl(id, IPC_RMID, NULL), "shmat");
    return register_memory(end, memory, PAGE);
}

BROKEN(a_sends_buffer_after_its_region, "buffer-freed", "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = heap_region(&pair.a, 64);
    void *block = mr->addr;
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(mr, 0, 64), SIGNALED); /* reported */
    deregister(mr);
    free(block); /* reported */
    close_pair(&pair);
}

BROKEN(a_reads_buffer_by_munmap, "buffer-freed", "no-threads")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = mapped_region(&pair.a, PAGE);
    post(&pair.a, IBV_WR_RDMA_READ, bytes(mr, 100, 64), SIGNALED); /* reported */
    munmap(mr->addr, PAGE);                                        /* reported */
    next_completion(&pair.a);
}

BROKEN(a_shared_receive, "buffer-freed", "")
{
    struct pair pair = {.a.shared_receives = true};

    connect_pair(&pair);
    struct ibv_mr *mr = heap_region(&pair.a, 4096);
    post_receive(&pair.a, bytes(mr, 2000, 64)); /* reported */
    free(mr->addr);                             /* reported */
}

BROKEN(by_realloc, "buffer-freed", "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = heap_region(&pair.a, 64);
    post_receive(&pair.a, bytes(mr, 0, 64));   /* reported */
    void *moved = realloc(mr->addr, 64 << 20); /* reported */
    check(moved, "realloc");
    free(moved);
}

BROKEN(by_mremap, "buffer-freed", "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = mapped_region(&pair.a, 2 * PAGE);
    post_receive(&pair.a, bytes(mr, PAGE, 64)); /* reported */
    mremap(mr->addr, 2 * PAGE, PAGE, 0);        /* reported */
}

BROKEN(by_shmdt, "buffer-freed", "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = segment_region(&pair.a);
    post_receive(&pair.a, bytes(mr, 0, 64)); /* reported */
    shmdt(mr->addr);                         /* reported */
}

BROKEN(a_receive_after_its_region, "buffer-freed", "warning")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = heap_region(&pair.a, 64);
    void *block = mr->addr;
    post_receive(&pair.a, bytes(mr, 0, 64)); /* reported */
    deregister(mr);
    free(block); /* reported */
    close_pair(&pair);
}

BROKEN(a_receive_after_its_region_on_a_qp_that_goes_on, "buffer-freed", "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = heap_region(&pair.a, 64);
    void *block = mr->addr;
    post_receive(&pair.a, bytes(mr, 0, 64)); /* reported */
    deregister(mr);
    free(block);                                      /* reported */
    write_and_wait(&pair.a, bytes(pair.a.mr, 0, 64)); /* reported */
    close_pair(&pair);
}

BROKEN(a_shared_receive_after_its_region_on_a_qp_that_is_left, "buffer-freed", "")
{
    struct pair pair = {.a.shared_receives = true};

    connect_pair(&pair);
    struct ibv_mr *mr = heap_region(&pair.a, 64);
    void *block = mr->addr;
    post_receive(&pair.a, bytes(mr, 0, 64)); /* reported */
    deregister(mr);
    free(block); /* reported */
}

BROKEN(a_receive_after_its_region_on_a_qp_that_is_drained, "buffer-freed", "warning no-iwarp")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = heap_region(&pair.a, 64);
    void *block = mr->addr;
    post_receive(&pair.a, bytes(mr, 0, 64)); /* reported */
    deregister(mr);
    free(block); /* reported */
    move_to(&pair.a, IBV_QPS_ERR);
    post_receive(&pair.a, bytes(pair.a.mr, 0, 64));
}

BROKEN(a_receive_after_its_region_that_a_message_meets, "buffer-freed", "no-iwarp no-rxe")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = heap_region(&pair.b, 64);
    void *block = mr->addr;
    post_receive(&pair.b, bytes(mr, 0, 64)); /* reported */
    deregister(mr);
    free(block); /* reported */
    post(&pair.a, IBV_WR_SEND, bytes(pair.a.mr, 0, 64), SIGNALED);
    next_completion(&pair.b);
}

BROKEN(a_receive_whose_region_has_new_rights, "buffer-freed", "no-rxe")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = heap_region(&pair.a, 64);
    post_receive(&pair.a, bytes(mr, 0, 64)); /* reported */
    change_rights(mr);
    free(mr->addr); /* reported */
    close_pair(&pair);
}

BROKEN(a_send_that_was_answered, "buffer-freed", "warning")
{
    struct pair pair = {0};

    connect_pair(&pair);
    expect_reply(&pair);
    struct ibv_mr *mr = heap_region(&pair.a, 64);
    post(&pair.a, IBV_WR_SEND, bytes(mr, 0, 64), 0); /* reported */
    reply(&pair);
    free(mr->addr); /* reported */
}

static void free_after(struct pair *pair, void (*stop)(struct end *end))
{
    connect_pair(pair);
    struct ibv_mr *mr = heap_region(&pair->a, 128);
    void *block = mr->addr;
    post_receive(&pair->a, bytes(mr, 0, 64));
    post(&pair->a, IBV_WR_RDMA_WRITE, bytes(mr, 64, 64), 0);
    stop(&pair->a);
    free(block);
    deregister(mr);
    close_pair(pair);
}

static void reset(struct end *end)
{
    move_to(end, IBV_QPS_RESET);
}

static void flush(struct end *end)
{
    move_to(end, IBV_QPS_ERR);
}

static void disconnect(struct end *end)
{
    check(!rdma_disconnect(end->id), "rdma_disconnect");
}

static void fail(struct end *end)
{
    end->remote_address = 8;
    post(end, IBV_WR_RDMA_READ, bytes(end->mr, 0, 8), SIGNALED);
    next_completion(end);
}

LEGAL(after_the_qp_was_destroyed, "clean")
{
    free_after(&(struct pair){0}, destroy_qp);
}

LEGAL(after_the_qp_was_reset, "clean no-iwarp")
{
    free_after(&(struct pair){0}, reset);
}

LEGAL(after_the_qp_was_flushed, "clean")
{
    free_after(&(struct pair){0}, flush);
}

LEGAL(after_a_disconnect, "clean iwarp")
{
    free_after(&(struct pair){0}, disconnect);
}

LEGAL(after_a_request_failed, "")
{
    free_after(&(struct pair){0}, fail);
}

LEGAL(after_the_srqs_qp_was_destroyed, "")
{
    free_after(&(struct pair){.a.shared_receives = true}, destroy_qp);
}

LEGAL(neighbours_and_calls_that_take_nothing, "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    void *volatile before = malloc(64);
    struct ibv_mr *heap = heap_region(&pair.a, 64), *mapped = mapped_region(&pair.a, 2 * PAGE);
    void *volatile after = malloc(64);
    post_receive(&pair.a, bytes(heap, 0, 64));
    post_receive(&pair.a, bytes(mapped, 0, PAGE));
    free(before);
    free(after);
    check(munmap((char *)mapped->addr + 1, PAGE), "munmap within a page");
    check(mmap(mapped->addr, PAGE, PROT_READ, MAP_FIXED | MAP_SHARED, -1, 0) == MAP_FAILED, "mmap");
    check(!munmap((char *)mapped->addr + PAGE, PAGE), "munmap");
    write_and_wait(&pair.a, bytes(mapped, 0, 64));
}

LEGAL(in_a_child, "no-threads")
{
    struct pair pair = {0};
    int status;

    connect_pair(&pair);
    post_receive(&pair.a, bytes(pair.a.mr, 0, 64));
    if (!fork()) {
        free(pair.a.buffer);
        exit(0);
    }
    check(wait(&status) > 0 && !status, "the child");
    close_pair(&pair);
}

/* stale-region */

BROKEN(a_large_block_that_was_freed, "stale-region", "no-threads")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = heap_region(&pair.a, 1 << 20);               /* reported */
    free(mr->addr);                                                  /* reported */
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(mr, 4096, 64), SIGNALED); /* reported */
    next_completion(&pair.a);
}

BROKEN(unmapped_by_number_in_a_stream, "stale-region", "no-threads")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = mapped_region(&pair.a, PAGE); /* reported */
    for (int i = 0; i < 200; i++)
        write_and_wait(&pair.a, bytes(mr, 0, 64));
    syscall(SYS_munmap, mr->addr, PAGE);                          /* reported */
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(mr, 0, 64), SIGNALED); /* reported */
    next_completion(&pair.a);
}

BROKEN(a_receive_into_discarded_pages, "stale-region", "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = mapped_region(&pair.a, 2 * PAGE);  /* reported */
    madvise((char *)mr->addr + PAGE, PAGE, MADV_DONTNEED); /* reported */
    post_receive(&pair.a, bytes(mr, PAGE - 32, 64));       /* reported */
}

BROKEN(a_file_that_was_cut, "stale-region", "")
{
    struct pair pair = {0};
    int fd = memfd_create("cut", 0);

    connect_pair(&pair);
    check(fd >= 0 && !ftruncate(fd, PAGE), "memfd_create");
    void *memory = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    struct ibv_mr *mr = register_memory(&pair.a, memory, PAGE);   /* reported */
    check(!ftruncate(fd, 0), "ftruncate");                        /* reported */
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(mr, 0, 64), SIGNALED); /* reported */
    next_completion(&pair.a);
}

BROKEN(below_a_lowered_break, "stale-region", "no-threads")
{
    struct pair pair = {0};
    void *volatile room = malloc(PAGE);

    connect_pair(&pair);
    char *old = sbrk(4 * PAGE);
    check(syscall(SYS_brk, 0) == (long)(old + 4 * PAGE), "sbrk");
    free(room); /* so that malloc need not raise the break meanwhile */
    struct ibv_mr *mr = register_memory(&pair.a, old + 2 * PAGE, 64); /* reported */
    sbrk(-4 * PAGE);                                                  /* reported */
    post_receive(&pair.a, bytes(mr, 0, 64));                          /* reported */
}

enum {
    HEAP_BLOCK = 8 << 20
};

/* A region at the end of a block at the top of the main heap. */
static struct ibv_mr *region_at_the_top(struct end *end, char **block)
{
    /* The region's own structures need room below the block. */
    void *volatile room = malloc(PAGE);

    check(mallopt(M_MMAP_THRESHOLD, 2 * HEAP_BLOCK) && (*block = malloc(HEAP_BLOCK)), "malloc");
    free(room);
    return register_memory(end, *block + HEAP_BLOCK - 64, 64);
}

BROKEN(in_a_heap_that_free_has_shrunk, "stale-region", "no-rxe no-threads")
{
    struct pair pair = {0};
    char *block;

    connect_pair(&pair);
    struct ibv_mr *mr = region_at_the_top(&pair.a, &block);       /* reported */
    free(block);                                                  /* reported */
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(mr, 0, 64), SIGNALED); /* reported */
    next_completion(&pair.a);
}

BROKEN(written_by_the_peer_in_a_heap_that_has_grown_again, "stale-region", "no-rxe no-threads")
{
    struct pair pair = {0};
    char *block;

    connect_pair(&pair);
    struct ibv_mr *mr = region_at_the_top(&pair.b, &block); /* reported */
    aim_at(&pair.a, mr);
    void *volatile rest = realloc(block, 1); /* reported */
    char *volatile again = calloc(1, HEAP_BLOCK + PAGE);
    pair.a.buffer[0] = 1;
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 64), SIGNALED);
    next_completion(&pair.a);
    if (!rest || !again || memchr(again, 1, HEAP_BLOCK + PAGE))
        abort();
}

LEGAL(in_a_heap_that_may_not_shrink, "no-threads")
{
    struct pair pair = {0};
    char *block;

    connect_pair(&pair);
    check(mallopt(M_TRIM_THRESHOLD, -1), "mallopt");
    struct ibv_mr *mr = region_at_the_top(&pair.a, &block);
    free(block);
    void *volatile again = malloc(HEAP_BLOCK);
    write_and_wait(&pair.a, bytes(mr, 0, 64));
    free(again);
}

BROKEN(after_a_change_of_rights, "stale-region", "no-rxe")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = mapped_region(&pair.a, PAGE); /* reported */
    map_at(mr->addr, PAGE);                           /* reported */
    change_rights(mr);
    post_receive(&pair.a, bytes(mr, 0, 64)); /* reported */
}

LEGAL(after_a_new_translation, "no-rxe")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = mapped_region(&pair.a, PAGE);
    map_at(mr->addr, PAGE);
    check(!ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, mr->addr, PAGE, 0),
          "ibv_rereg_mr");
    write_and_wait(&pair.a, bytes(mr, 0, 64));
}

BROKEN(under_a_segment, "stale-region", "")
{
    struct pair pair = {0};
    int id = shmget(IPC_PRIVATE, PAGE, 0600);

    connect_pair(&pair);
    struct ibv_mr *mr = mapped_region(&pair.a, PAGE); /* reported */
    void *segment = shmat(id, mr->addr, SHM_REMAP);   /* reported */
    check(!shmctl(id, IPC_RMID, NULL) && segment == mr->addr, "shmat");
    post_receive(&pair.a, bytes(mr, 0, 64)); /* reported */
}

BROKEN(used_by_the_peer, "stale-region", "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = mapped_region(&pair.b, PAGE); /* reported */
    aim_at(&pair.a, mr);
    map_at(mr->addr, PAGE); /* reported */
    post(&pair.a, IBV_WR_RDMA_READ, bytes(pair.a.mr, 0, 64), SIGNALED);
    next_completion(&pair.a);
}

LEGAL(a_lazy_cache_that_drops_a_stale_region_before_use, "clean")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *cached = mapped_region(&pair.a, PAGE);
    char *memory = cached->addr;
    for (int i = 0; i < 8; i++) {
        write_and_wait(&pair.a, bytes(cached, 0, 64));
        map_at(memory, PAGE);
        write_and_wait(&pair.a, bytes(pair.a.mr, 0, 64));
        struct ibv_mr *fresh = register_memory(&pair.a, memory, PAGE);
        write_and_wait(&pair.a, bytes(fresh, 0, 64));
        deregister(cached);
        cached = fresh;
    }
    deregister(cached);
    close_pair(&pair);
}

LEGAL(a_free_that_keeps_its_pages, "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = heap_region(&pair.a, 200);
    struct ibv_sge sge = bytes(mr, 0, 64);
    free(mr->addr);
    void *volatile again = malloc(200);
    if ((uintptr_t)again == sge.addr)
        write_and_wait(&pair.a, sge);
    free(again);
}

LEGAL(pages_that_are_only_offered_back, "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = mapped_region(&pair.a, PAGE);
    check(!madvise(mr->addr, PAGE, MADV_FREE), "madvise");
    write_and_wait(&pair.a, bytes(mr, 0, 64));
}

LEGAL(an_on_demand_region, "no-rxe no-iwarp")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = ibv_reg_mr(pair.a.pd, map_at(NULL, PAGE), PAGE, IBV_ACCESS_ON_DEMAND);
    check(mr, "ibv_reg_mr");
    map_at(mr->addr, PAGE);
    write_and_wait(&pair.a, bytes(mr, 0, 64));
}
