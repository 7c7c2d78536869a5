/*
 * usage: verbs_flusher ADDRESS PORT [SERVER]
 *
 * The client writes to the server and flushes, and then asks for a right that the region lacks.
 */
#include "device/verbs/rig/flush.h"

enum {
    LENGTH = 8192
};

static void flush_server(struct end *end)
{
    struct flush flush = {1, end->peer.rkey, end->peer.address, LENGTH, RIG_GLOBAL, RIG_RANGE};

    rig_fill(end->data, LENGTH, 1);
    for (flush.level = RIG_RANGE; flush.level <= RIG_REGION; flush.level++) {
        POST(end, RDMA_WRITE, .length = LENGTH, .unsignalled = true);
        OK(rig_flush(end, flush));
        EQUAL(SENT(end, 1, SUCCESS).opcode, RIG_WC_FLUSH);
    }
    flush.level = RIG_RANGE;
    flush.type = RIG_PERSISTENT;
    OK(rig_flush(end, flush));
    SENT(end, 1, REM_ACCESS_ERR);
}

int main(int argc, char **argv)
{
    bool client = argc == 4;

    CHECK(argc == 3 || client);
    rig_open(argv[1]);
    struct end *end = rig_end(
        SETUP(.send_ops = client ? RIG_WITH_FLUSH : 0, .access = RIG_REMOTE | RIG_FLUSH_RIGHTS));

    end->mr = rig_mr(rig.pd, end->data, LENGTH, RIG_ACCESS | RIG_ACCESS_GLOBAL);
    int control = client ? rig_dial(argv[3], argv[2]) : rig_accept(rig_listen(argv[1], argv[2]));

    rig_connect_over(control, end);
    if (client)
        flush_server(end);
    rig_meet(control);
    rig_fill(end->data + LENGTH, LENGTH, 1);
    SAME(end->data, end->data + LENGTH, LENGTH);
    puts("flushed");
    return 0;
}
