/* Six messages, for which the client takes two completions and the server wakes at most once. */
#include "work.h"

enum {
    MESSAGES = 6,
    BATCH = 3
};

static char messages[MESSAGES][8];

/* Sleeps until the CQ has an event, or the CM says that the peer has left. */
static void sleep_on_channels(struct end *end)
{
    struct pollfd channels[] = {{.fd = end->completions->fd, .events = POLLIN},
                                {.fd = end->events->fd, .events = POLLIN}};
    struct ibv_cq *cq;
    void *context;

    check(poll(channels, 2, -1) > 0, "poll");
    if (channels[0].revents) {
        check(!ibv_get_cq_event(end->completions, &cq, &context), "ibv_get_cq_event");
        ibv_ack_cq_events(cq, 1);
    } else {
        disconnect(end);
    }
}

static void serve(struct end *end, struct ibv_mr *mr)
{
    struct ibv_wc wc;
    int received = 0, count;

    for (int i = 0; i < MESSAGES; i++)
        post_receive(end, i, piece(mr, messages[i], sizeof(messages[i])));
    establish(end, NULL, 0);

    for (;;) {
        check_verb(ibv_req_notify_cq(end->cq, 1 /* solicited only */), "ibv_req_notify_cq");
        for (; (count = ibv_poll_cq(end->cq, 1, &wc)) > 0; received++) {
            check_status(&wc);
            printf("received \"%.7s\"\n", messages[wc.wr_id]);
        }
        check(count == 0, "ibv_poll_cq");
        if (received == MESSAGES)
            return;
        sleep_on_channels(end);
    }
}

static void send_all(struct end *end, struct ibv_mr *mr)
{
    establish(end, NULL, 0);
    for (int i = 0; i < MESSAGES; i++) {
        struct ibv_send_wr wr = {.wr_id = i, .opcode = IBV_WR_SEND};

        if (i % BATCH == BATCH - 1)
            wr.send_flags |= IBV_SEND_SIGNALED;
        if (i == MESSAGES - 1)
            wr.send_flags |= IBV_SEND_SOLICITED;
        snprintf(messages[i], sizeof(messages[i]), "part %c", '0' + i);
        post(end, wr, piece(mr, messages[i], sizeof(messages[i])));
        if (wr.send_flags & IBV_SEND_SIGNALED)
            printf("all up to request %" PRIu64 " are done\n", next_success(end).wr_id);
    }
}

int main(int argc, char **argv)
{
    struct end end = start(argc, argv, RDMA_PS_TCP);
    struct ibv_mr *mr = register_memory(&end, messages, sizeof(messages), IBV_ACCESS_LOCAL_WRITE);

    (end.server ? serve : send_all)(&end, mr);
    hang_up(&end);
    check_verb(ibv_dereg_mr(mr), "ibv_dereg_mr");
    close_end(&end);
    return 0;
}
