/* A ping of three packets, a pong of one, and a Read that brings the ping back. */
#include "work.h"

static struct {
    uint8_t ping[10000], copy[10000];
    char pong[4];
} memory;

static void serve(struct end *end, struct ibv_mr *mr)
{
    post_receive(end, 0, piece(mr, memory.ping, sizeof(memory.ping)));
    accept_with_offer(end, mr);
    printf("received %u bytes\n", next_success(end).byte_len);
    post(end, (struct ibv_send_wr){.opcode = IBV_WR_SEND}, piece(mr, memory.pong, 4));
}

static void ask(struct end *end, struct ibv_mr *mr)
{
    uint8_t timeout = 14; /* 4.096 us << 14 is 67 ms */
    struct rdma_conn_param param = {.initiator_depth = 1};
    struct offer offer;

    for (size_t i = 0; i < sizeof(memory.ping); i++)
        memory.ping[i] = i % 251;
    post_receive(end, 0, piece(mr, memory.pong, sizeof(memory.pong)));
    check(!rdma_set_option(end->id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1),
          "rdma_set_option");
    param.retry_count = 6;
    param.responder_resources = READ_DEPTH;
    check(!rdma_connect(end->id, &param), "rdma_connect");
    expect(end, RDMA_CM_EVENT_ESTABLISHED);
    memcpy(&offer, end->peer_data, sizeof(offer));

    struct ibv_send_wr wr = {.opcode = IBV_WR_SEND};
    perform(end, wr, piece(mr, memory.ping, sizeof(memory.ping)));
    next_success(end); /* the ping and the pong complete in either order */

    wr.opcode = IBV_WR_RDMA_READ;
    wr.wr.rdma.remote_addr = be64toh(offer.address);
    wr.wr.rdma.rkey = be32toh(offer.rkey);
    perform(end, wr, piece(mr, memory.copy, sizeof(memory.copy)));
    if (memcmp(memory.ping, memory.copy, sizeof(memory.ping)) != 0)
        errx(1, "the bytes differ");
    puts("every byte came back");
}

int main(int argc, char **argv)
{
    struct end end = start(argc, argv, RDMA_PS_TCP);
    /* On iWARP, the buffer of a Read needs the right of a Write. */
    unsigned access =
        IBV_ACCESS_LOCAL_WRITE | (end.server ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE);
    struct ibv_mr *mr = register_memory(&end, &memory, sizeof(memory), access);

    (end.server ? serve : ask)(&end, mr);
    hang_up(&end);
    check_verb(ibv_dereg_mr(mr), "ibv_dereg_mr");
    close_end(&end);
    return 0;
}
