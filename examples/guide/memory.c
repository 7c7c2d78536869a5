/* The client reads the server's memory, writes it back in capitals, and then says so. */
#include <ctype.h>

#include "work.h"

static char text[32];

static struct ibv_mr *serve(struct end *end)
{
    unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    struct ibv_mr *mr = register_memory(end, text, sizeof(text), access);
    struct ibv_recv_wr notice = {.wr_id = 3}, *bad;

    strcpy(text, "remote direct memory access");
    check_verb(ibv_post_recv(end->id->qp, &notice, &bad), "ibv_post_recv");
    accept_with_offer(end, mr);

    next_success(end); /* the notice; the Read and the Write complete nothing here */
    printf("the memory now holds \"%.31s\"\n", text);
    return mr;
}

static struct ibv_mr *visit(struct end *end)
{
    /* On iWARP a Read's response arrives like a Write, and needs the same right. */
    bool iwarp = end->id->verbs->device->transport_type == IBV_TRANSPORT_IWARP;
    unsigned rights = IBV_ACCESS_LOCAL_WRITE | (iwarp ? IBV_ACCESS_REMOTE_WRITE : 0);
    struct ibv_mr *mr = register_memory(end, text, sizeof(text), rights);
    struct offer offer = connect_for_offer(end);

    struct ibv_send_wr wr = {
        .wr_id = 1,
        .opcode = IBV_WR_RDMA_READ,
        .wr.rdma = {.remote_addr = offer.address, .rkey = offer.rkey},
    };
    perform(end, wr, piece(mr, text, sizeof(text)));
    printf("read \"%.31s\"\n", text);

    for (size_t i = 0; i < sizeof(text); i++)
        text[i] = toupper((unsigned char)text[i]);
    wr.wr_id = 2;
    wr.opcode = IBV_WR_RDMA_WRITE;
    perform(end, wr, piece(mr, text, sizeof(text)));

    struct ibv_send_wr notice = {.wr_id = 3, .opcode = IBV_WR_SEND}, *bad;
    notice.send_flags = IBV_SEND_SIGNALED;
    check_verb(ibv_post_send(end->id->qp, &notice, &bad), "ibv_post_send");
    next_success(end);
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
