/* The client adds to a counter in the server's memory, and tries twice to swap it. */
#include "work.h"

static _Alignas(8) uint64_t word;

/* Returns the value that the server's word had before. */
static uint64_t atomic(struct end *end, struct ibv_mr *mr, struct offer offer,
                       enum ibv_wr_opcode opcode, uint64_t compare_add, uint64_t swap)
{
    struct ibv_send_wr wr = {
        .wr_id = 1,
        .opcode = opcode,
        .wr.atomic.remote_addr = offer.address,
        .wr.atomic.rkey = offer.rkey,
        .wr.atomic.compare_add = compare_add,
        .wr.atomic.swap = swap,
    };

    perform(end, wr, piece(mr, &word, sizeof(word)));
    return word;
}

static void count(struct end *end, struct ibv_mr *mr)
{
    struct offer offer = connect_for_offer(end);
    uint64_t old = atomic(end, mr, offer, IBV_WR_ATOMIC_FETCH_AND_ADD, 2, 0);

    printf("add 2: it was %" PRIu64 "\n", old);
    for (int attempt = 0; attempt < 2; attempt++) {
        old = atomic(end, mr, offer, IBV_WR_ATOMIC_CMP_AND_SWP, 42, 7);
        printf("swap 42 for 7: it was %" PRIu64 ", so %s\n", old, old == 42 ? "done" : "not done");
    }
}

int main(int argc, char **argv)
{
    struct end end = start(argc, argv, RDMA_PS_TCP);
    struct ibv_device_attr device;

    check_verb(ibv_query_device(end.id->verbs, &device), "ibv_query_device");
    if (device.atomic_cap == IBV_ATOMIC_NONE)
        errx(1, "the device has no atomics");

    unsigned access = IBV_ACCESS_LOCAL_WRITE | (end.server ? IBV_ACCESS_REMOTE_ATOMIC : 0);
    struct ibv_mr *mr = register_memory(&end, &word, sizeof(word), access);
    if (end.server) {
        word = 40;
        accept_with_offer(&end, mr);
    } else {
        count(&end, mr);
    }
    hang_up(&end);
    if (end.server)
        printf("the counter ends at %" PRIu64 "\n", word);
    check_verb(ibv_dereg_mr(mr), "ibv_dereg_mr");
    close_end(&end);
    return 0;
}
