/* The client reads the server's memory, writes it back in capitals, and then says so. */
#include <ctype.h>

#include "work.h"

static struct {
    char text[32], notice[4];
} memory;

static struct ibv_mr *serve(struct end *end)
{
    unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    struct ibv_mr *mr = register_memory(end, &memory, sizeof(memory), access);

    strcpy(memory.text, "remote direct memory access");
    post_receive(end, 3, piece(mr, memory.notice, sizeof(memory.notice)));
    accept_with_offer(end, mr);

    next_success(end); /* the notice; the Read and the Write complete nothing here */
    printf("the memory now holds \"%.31s\"\n", memory.text);
    return mr;
}

static struct ibv_mr *visit(struct end *end)
{
    /* On iWARP a Read's response arrives like a Write, and needs the same right. */
    bool iwarp = end->id->verbs->device->transport_type == IBV_TRANSPORT_IWARP;
    unsigned rights = IBV_ACCESS_LOCAL_WRITE | (iwarp ? IBV_ACCESS_REMOTE_WRITE : 0);
    struct ibv_mr *mr = register_memory(end, &memory, sizeof(memory), rights);
    struct offer offer = connect_for_offer(end);

    struct ibv_send_wr wr = {
        .wr_id = 1,
        .opcode = IBV_WR_RDMA_READ,
        .wr.rdma = {.remote_addr = offer.address, .rkey = offer.rkey},
    };
    perform(end, wr, piece(mr, memory.text, sizeof(memory.text)));
    printf("read \"%.31s\"\n", memory.text);

    for (size_t i = 0; i < sizeof(memory.text); i++)
        memory.text[i] = toupper((unsigned char)memory.text[i]);
    wr.wr_id = 2;
    wr.opcode = IBV_WR_RDMA_WRITE;
    perform(end, wr, piece(mr, memory.text, sizeof(memory.text)));

    struct ibv_send_wr notice = {.wr_id = 3, .opcode = IBV_WR_SEND};
    perform(end, notice, piece(mr, memory.notice, sizeof(memory.notice)));
    return mr;
}

int main(int argc, char **argv)
{
    struct end end = start(argc, argv, RDMA_PS_TCP);
    struct ibv_mr *mr = end.server ? serve(&end) : visit(&end);

    hang_up(&end);
    check_verb(ibv_dereg_mr(mr), "ibv_dereg_mr");
    close_end(&end);
    return 0;
}
