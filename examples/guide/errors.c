/* One Read of three goes past the end of the server's region. Both sides report what they learn. */
#include "work.h"

static char memory[64];

static void report_events(struct ibv_context *device)
{
    struct pollfd pending = {.fd = device->async_fd, .events = POLLIN};
    struct ibv_async_event event;

    while (poll(&pending, 1, 0) > 0) {
        check(!ibv_get_async_event(device, &event), "ibv_get_async_event");
        if (event.event_type != IBV_EVENT_COMM_EST)
            printf("event: %s\n", ibv_event_type_str(event.event_type));
        ibv_ack_async_event(&event);
    }
}

static void serve(struct end *end, struct ibv_mr *mr)
{
    post_receive(end, 0, piece(mr, memory, 16));
    accept_with_offer(end, mr);
    hang_up(end);
    report_events(end->id->verbs);
}

static void overreach(struct end *end, struct ibv_mr *mr)
{
    struct offer offer = connect_for_offer(end);
    const uint32_t offsets[] = {0, offer.length - 8, 16};
    struct ibv_sge sge = piece(mr, memory, 16);
    struct ibv_send_wr reads[3], *bad;

    perform(end, (struct ibv_send_wr){.wr_id = 0, .opcode = IBV_WR_SEND}, sge);
    for (int i = 0; i < 3; i++)
        reads[i] = (struct ibv_send_wr){
            .wr_id = i + 1,
            .next = i < 2 ? &reads[i + 1] : NULL,
            .opcode = IBV_WR_RDMA_READ,
            .send_flags = IBV_SEND_SIGNALED,
            .sg_list = &sge,
            .num_sge = 1,
            .wr.rdma = {.remote_addr = offer.address + offsets[i], .rkey = offer.rkey},
        };
    check_verb(ibv_post_send(end->id->qp, reads, &bad), "ibv_post_send");

    for (int i = 0; i < 3; i++) {
        struct ibv_wc wc = next_completion(end);

        printf("request %" PRIu64 ": %s\n", wc.wr_id, ibv_wc_status_str(wc.status));
    }
    hang_up(end);
}

int main(int argc, char **argv)
{
    struct end end = start(argc, argv, RDMA_PS_TCP);
    unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    struct ibv_mr *mr = register_memory(&end, memory, sizeof(memory), access);

    (end.server ? serve : overreach)(&end, mr);
    check_verb(ibv_dereg_mr(mr), "ibv_dereg_mr");
    close_end(&end);
    return 0;
}
