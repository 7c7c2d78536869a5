/*
 * One end of a connection with a mistake in it. The client posts, and the server only waits.
 *
 *     peers_end MISTAKE ADDRESS PORT [SERVER]
 */
#include <sys/mman.h>

#include "device/verbs/rig/rig.h"

enum {
    READS = 6,
    LENGTH = 4000,
};

static const char *mistake;

static bool is(const char *name)
{
    return strcmp(mistake, name) == 0;
}

static void connect_end(int control, struct end *end, bool client)
{
    struct card card = rig_card(end);

    if (is("key"))
        card.rkey = end->mr->lkey;
    rig_trade(control, &card, sizeof(card));
    if (is("mtu") && !client)
        card.mtu = IBV_MTU_256;
    if (!client)
        card.psn += is("psn-ahead") ? -100U : is("psn-behind") ? 100 : 0;
    if (is("gid") && !client)
        card.gid.raw[15] = 254; /* another loopback address, or the lab's other host */
    rig_connect(end, card);
}

static void post_requests(struct end *end)
{
    for (size_t i = 0; i < READS; i++)
        POST(end, RDMA_READ, .local = i * 8, .length = 8, .unsignalled = true);
    POST(end, RDMA_WRITE, .local = LENGTH, .length = LENGTH, .unsignalled = true);
    POST(end, SEND, .local = LENGTH, .length = 8);
    puts(ibv_wc_status_str(rig_next(end->send_cq).status));
}

int main(int argc, char **argv)
{
    CHECK(argc >= 4);
    bool client = argc > 4;

    mistake = argv[1];
    rig_open(argv[2]);
    int listener = client ? -1 : rig_listen(argv[2], argv[3]);
    int control = client ? rig_dial(argv[4], argv[3]) : rig_accept(listener);
    bool silent = is("gid") || is("psn-ahead") || is("psn-behind");
    struct end *end = rig_end(SETUP(.reads = is("depth") && !client ? 2 : READS,
                                    .rnr_retries = is("receive") ? 2 : 7, .rnr_timer = 1,
                                    .timeout = silent ? 10 : 18));

    connect_end(control, end, client);
    if (!client && !is("receive"))
        RECEIVE(end, .local = 32768, .length = 8);
    if (!client && is("stale"))
        CHECK(mmap(end->data, 4096, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS,
                   -1, 0) == end->data);
    rig_meet(control);
    if (client)
        post_requests(end);
    rig_meet(control);
    rig_release_all();
    rig_close();
    return 0;
}
