/* Sends a text with a 32-bit tag: as immediate data where the transport has it, else in front. */
#include "work.h"

static struct {
    uint32_t tag;
    char text[16];
} message;

static const char *transport_name(struct end *end)
{
    struct ibv_port_attr port;

    if (end->id->verbs->device->transport_type == IBV_TRANSPORT_IWARP)
        return "iWARP";
    check_verb(ibv_query_port(end->id->verbs, end->id->port_num, &port), "ibv_query_port");
    return port.link_layer == IBV_LINK_LAYER_ETHERNET ? "RoCE" : "InfiniBand";
}

static void serve(struct end *end, struct ibv_sge sge)
{
    post_receive(end, 1, sge);
    establish(end, NULL, 0);

    struct ibv_wc wc = next_success(end);
    uint32_t tag = wc.wc_flags & IBV_WC_WITH_IMM ? wc.imm_data : message.tag;
    printf("\"%.15s\" with tag %u, in %u bytes\n", message.text, be32toh(tag), wc.byte_len);
}

static void tell(struct end *end, struct ibv_sge sge, bool immediate)
{
    struct ibv_send_wr wr = {.wr_id = 1, .opcode = immediate ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND};

    wr.imm_data = message.tag = htobe32(1234);
    strcpy(message.text, "portable");
    establish(end, NULL, 0);
    perform(end, wr, sge);
}

int main(int argc, char **argv)
{
    struct end end = start(argc, argv, RDMA_PS_TCP);
    struct ibv_mr *mr = register_memory(&end, &message, sizeof(message), IBV_ACCESS_LOCAL_WRITE);
    bool immediate = end.id->verbs->device->transport_type != IBV_TRANSPORT_IWARP;
    struct ibv_sge sge = immediate ? piece(mr, message.text, sizeof(message.text))
                                   : piece(mr, &message, sizeof(message));

    printf("the transport is %s\n", transport_name(&end));
    if (end.server)
        serve(&end, sge);
    else
        tell(&end, sge, immediate);
    hang_up(&end);
    check_verb(ibv_dereg_mr(mr), "ibv_dereg_mr");
    close_end(&end);
    return 0;
}
