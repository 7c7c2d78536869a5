/* Keeps a region for an address at which other memory has come to lie. */
#include <sys/mman.h>

#include "example.h"

static void example(void)
{
    const int access = PROT_READ | PROT_WRITE, kind = MAP_PRIVATE | MAP_ANONYMOUS;
    struct pair pair = {0};
    struct end *end = &pair.a;

    connect_pair(&pair);
    char *memory = mmap(NULL, 4096, access, kind, -1, 0);
    check(memory != MAP_FAILED, "mmap");

    struct ibv_mr *mr = register_memory(end, memory, 4096);       /* reported */
    memory = mmap(memory, 4096, access, kind | MAP_FIXED, -1, 0); /* reported */
    check(memory != MAP_FAILED, "mmap");
    if (MENDED) {
        check_verb(ibv_dereg_mr(mr), "ibv_dereg_mr");
        mr = register_memory(end, memory, 4096);
    }
    snprintf(memory, 64, "new data");
    post(end, IBV_WR_RDMA_WRITE, bytes(mr, 0, 64), IBV_SEND_SIGNALED); /* reported */
    next_completion(end);

    check_verb(ibv_dereg_mr(mr), "ibv_dereg_mr");
    munmap(memory, 4096);
    close_pair(&pair);
}
