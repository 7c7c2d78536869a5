/*
 * usage: cluster_lids [SERVER]
 *
 * The client sends a datagram to the server's LID. The server answers to the LID in its completion.
 * Without a second process, `cluster_lids to LID` sends one to its own QP number at that LID.
 */
#include "device/verbs/rig/rig.h"

#define PORT "18515"

static void send_to(struct end *end, uint16_t lid)
{
    end->ah = MADE(ibv_create_ah(rig.pd, &(struct ibv_ah_attr){.dlid = lid, .port_num = 1}));
    POST(end, SEND, .length = 8);
    SENT(end, 0, SUCCESS);
}

int main(int argc, char **argv)
{
    rig_open(NULL);
    struct end *end = rig_end(SETUP(.type = IBV_QPT_UD));
    uint16_t lid = rig.port.lid;

    if (argc > 2) {
        rig_connect(end, rig_card(end));
        RECEIVE(end, .local = 1024, .length = 1024);
        lid = (uint16_t)strtoul(argv[2], NULL, 0);
    } else {
        int control = argc > 1 ? rig_dial(argv[1], PORT) : rig_accept(rig_listen("0.0.0.0", PORT));

        rig_connect_over(control, end);
        RECEIVE(end, .local = 1024, .length = 1024);
        rig_trade(control, &lid, sizeof(lid));
    }
    if (argc > 1)
        send_to(end, lid);
    struct ibv_wc received = RECEIVED(end, 0, SUCCESS);

    if (argc == 1)
        send_to(end, received.slid);
    printf("%#x heard %#x\n", rig.port.lid, received.slid);
    return 0;
}
