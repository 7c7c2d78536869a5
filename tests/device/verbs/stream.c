/*
 * usage: verbs_stream [-b] [-c CLIENTS] OWN-ADDRESS PORT
 *        verbs_stream [-b] [-n MESSAGES] [-s SIZE] [-t TIMEOUT] OWN-ADDRESS PORT SERVER
 *
 * Clients send numbered, seeded messages over RC, all at once, and the server checks each byte. A
 * client stops early on SIGUSR1. The server carries on when a client fails. With -b both spin on
 * their CQ; otherwise they sleep on a completion channel.
 */
#include <arpa/inet.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <unistd.h>

#include "rig/rig.h"

#define WINDOW 8
#define SLOT 65536
#define MAX_CLIENTS 100
#define LIFE_SECONDS 600

struct client {
    struct end *end;
    uint32_t received;
};

static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
/* The channel, and then each client's TCP connection until that client is done. */
static struct pollfd watched[1 + MAX_CLIENTS];
static struct client clients[MAX_CLIENTS];
static int client_count = 1, unfinished, failed;
static bool busy;
static volatile sig_atomic_t stopping;

static uint64_t seed_of(uint32_t qp, uint32_t number)
{
    return (uint64_t)qp << 32 | number;
}

/* Returns false if a TCP connection closed, or a signal came, first. */
static bool next_completion(struct ibv_wc *wc)
{
    int count;

    while (!(count = ibv_poll_cq(cq, 1, wc))) {
        if (busy)
            continue;
        OK(ibv_req_notify_cq(cq, 0));
        if ((count = ibv_poll_cq(cq, 1, wc)))
            break;
        if (poll(watched, 1 + client_count, -1) < 0 || !watched[0].revents)
            return false;
        OK(ibv_get_cq_event(channel, &(struct ibv_cq *){0}, &(void *){0}));
        ibv_ack_cq_events(cq, 1);
    }
    EQUAL(count, 1);
    return true;
}

static void finish(int index, const char *problem)
{
    printf("client %d: %" PRIu32 " messages verified, %s\n", index, clients[index].received,
           problem ?: "done");
    close(watched[1 + index].fd);
    watched[1 + index] = (struct pollfd){.fd = -1};
    failed += problem != NULL;
    unfinished--;
}

static void post_receive(uint64_t id)
{
    RECEIVE(clients[id / WINDOW].end, .id = id, .local = id % WINDOW * SLOT, .length = SLOT);
}

static void take(const struct ibv_wc *wc)
{
    static uint8_t wanted[SLOT];
    int index = wc->wr_id / WINDOW;
    struct client *client = &clients[index];

    if (watched[1 + index].fd < 0)
        return;
    if (wc->status != IBV_WC_SUCCESS || !(wc->wc_flags & IBV_WC_WITH_IMM)) {
        finish(index, wc->status ? ibv_wc_status_str(wc->status) : NULL);
        return;
    }
    rig_fill(wanted, wc->byte_len, seed_of(client->end->peer.qp, client->received));
    if (ntohl(wc->imm_data) != client->received ||
        memcmp(client->end->data + wc->wr_id % WINDOW * SLOT, wanted, wc->byte_len) != 0) {
        finish(index, "wrong data");
        return;
    }
    client->received++;
    post_receive(wc->wr_id);
}

static int serve(int listener)
{
    struct ibv_wc wc;

    for (int i = 0; i < client_count; i++) {
        watched[1 + i] = (struct pollfd){rig_accept(listener), POLLIN, 0};
        clients[i].end = rig_end(SETUP(.recv_cq = cq, .size = WINDOW * SLOT));
        rig_connect_over(watched[1 + i].fd, clients[i].end);
        for (int slot = 0; slot < WINDOW; slot++)
            post_receive(i * WINDOW + slot);
    }
    for (int i = 0; i < client_count; i++)
        rig_meet(watched[1 + i].fd);
    for (unfinished = client_count; unfinished;) {
        if (next_completion(&wc)) {
            take(&wc);
            continue;
        }
        for (int i = 0; i < client_count; i++)
            if (watched[1 + i].revents)
                finish(i, "gone");
    }
    return failed != 0;
}

static void complete_send(uint32_t number)
{
    static uint64_t last_report;
    struct ibv_wc wc;

    while (!next_completion(&wc))
        continue;
    if (wc.status != IBV_WC_SUCCESS) {
        printf("message %" PRIu32 " failed: %s\n", number, ibv_wc_status_str(wc.status));
        exit(3);
    }
    EQUAL(wc.wr_id, number);
    if (util_now() - last_report > 20 * UTIL_MS) {
        printf("sent %" PRIu32 "\n", number + 1);
        last_report = util_now();
    }
}

static void stop(int number)
{
    stopping = true;
}

static int send_all(int control, uint32_t limit, uint32_t size, uint8_t timeout)
{
    struct end *end = rig_end(SETUP(.send_cq = cq, .size = WINDOW * SLOT, .timeout = timeout));
    uint32_t posted = 0, completed = 0;

    client_count = 0;
    signal(SIGUSR1, stop);
    rig_connect_over(control, end);
    rig_meet(control);
    for (; posted < limit && !stopping; posted++) {
        size_t offset = posted % WINDOW * SLOT;

        if (posted - completed == WINDOW)
            complete_send(completed++);
        rig_fill(end->data + offset, size, seed_of(end->qp->qp_num, posted));
        POST(end, SEND_WITH_IMM, .id = posted, .local = offset, .length = size, .imm = posted);
    }
    POST(end, SEND, .id = posted);
    while (completed <= posted)
        complete_send(completed++);
    CHECK(rig_readable(control, RIG_PATIENCE));
    return 0;
}

int main(int argc, char **argv)
{
    uint32_t limit = UINT32_MAX - 1, size = 20000, timeout = 19;

    for (int option; (option = getopt(argc, argv, "bc:n:s:t:")) != -1;) {
        uint32_t value = optarg ? strtoul(optarg, NULL, 0) : 0;

        CHECK(option != '?');
        busy |= option == 'b';
        client_count = option == 'c' ? (int)value : client_count;
        limit = option == 'n' ? value : limit;
        size = option == 's' ? value : size;
        timeout = option == 't' ? value : timeout;
    }
    CHECK(argc - optind >= 2 && client_count <= MAX_CLIENTS && size <= SLOT);
    argv += optind;
    alarm(LIFE_SECONDS);
    rig_open(argv[0]);
    channel = rig_channel();
    cq = rig_cq(2 * WINDOW * client_count, channel);
    watched[0] = (struct pollfd){channel->fd, POLLIN, 0};

    int status = argv[2] ? send_all(rig_dial(argv[2], argv[1]), limit, size, timeout)
                         : serve(rig_listen(argv[0], argv[1]));

    rig_close();
    return status;
}
