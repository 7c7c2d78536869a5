/* The client sends a datagram, and the server answers to wherever it came from. */
#include "work.h"

enum {
    INCOMING = 1,
    OUTGOING = 2
};

static struct {
    struct {
        struct ibv_grh grh; /* every receive on a UD QP starts with these 40 bytes */
        char text[16];
    } in;
    char out[16];
} memory;

static void send_to(struct end *end, struct ibv_mr *mr, struct ibv_ah *ah, uint32_t qp,
                    const char *text)
{
    struct ibv_send_wr wr = {
        .wr_id = OUTGOING,
        .opcode = IBV_WR_SEND,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.ud = {.ah = ah, .remote_qpn = qp, .remote_qkey = RDMA_UDP_QKEY},
    };

    snprintf(memory.out, sizeof(memory.out), "%s", text);
    post(end, wr, piece(mr, memory.out, sizeof(memory.out)));
}

static void show(const struct ibv_wc *wc)
{
    printf("\"%.15s\" from QP 0x%06x; byte_len is %u\n", memory.in.text, wc->src_qp, wc->byte_len);
}

static struct ibv_ah *serve(struct end *end, struct ibv_mr *mr)
{
    post_receive(end, INCOMING, piece(mr, &memory.in, sizeof(memory.in)));
    establish(end, NULL, 0);

    struct ibv_wc wc = next_success(end);
    show(&wc);
    struct ibv_ah *ah = ibv_create_ah_from_wc(end->pd, &wc, &memory.in.grh, end->id->port_num);
    check(ah, "ibv_create_ah_from_wc");
    send_to(end, mr, ah, wc.src_qp, "pong");
    next_success(end);
    return ah;
}

static struct ibv_ah *ask(struct end *end, struct ibv_mr *mr)
{
    struct ibv_sge room = piece(mr, &memory.in, sizeof(memory.in));

    post_receive(end, INCOMING, room);
    establish(end, NULL, 0);

    struct ibv_ah *ah = ibv_create_ah(end->pd, &end->peer_qp.ah_attr);
    check(ah, "ibv_create_ah");
    send_to(end, mr, ah, end->peer_qp.qp_num, "ping");
    for (int pending = 2; pending > 0; pending--) {
        struct ibv_wc wc = next_success(end);

        if (wc.wr_id == INCOMING)
            show(&wc);
    }
    return ah;
}

int main(int argc, char **argv)
{
    struct end end = start(argc, argv, RDMA_PS_UDP);
    struct ibv_mr *mr = register_memory(&end, &memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE);
    struct ibv_ah *ah = (end.server ? serve : ask)(&end, mr);

    check_verb(ibv_destroy_ah(ah), "ibv_destroy_ah");
    check_verb(ibv_dereg_mr(mr), "ibv_dereg_mr");
    close_end(&end);
    return 0;
}
