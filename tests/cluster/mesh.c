/*
 * usage: cluster_mesh HOST HOSTS ROUNDS
 *
 * One runs on each host. In a round each sends every other a message over RC, at timeout 14, and
 * checks theirs. They spin on their CQs, so that they starve each other of CPU.
 */
#include <unistd.h>

#include "device/verbs/rig/rig.h"

#define SIZE 65536
#define PORT "18515"
#define LIFE_SECONDS 240

enum {
    MAX_HOSTS = 128,
};

static struct end *ends[MAX_HOSTS];
static int numbers[MAX_HOSTS], peers;

static void join(int control, int host)
{
    numbers[peers] = host;
    rig_trade(control, &numbers[peers], sizeof(*numbers));
    ends[peers] = rig_end(SETUP(.timeout = 14, .size = 2 * SIZE));
    rig_connect_over(control, ends[peers]);
    peers++;
}

static void exchange(int host, int round)
{
    static uint8_t wanted[SIZE];

    for (int i = 0; i < peers; i++) {
        rig_fill(ends[i]->data, SIZE, (uint64_t)round << 16 | host << 8 | numbers[i]);
        RECEIVE(ends[i], .local = SIZE, .length = SIZE);
        POST(ends[i], SEND, .length = SIZE);
    }
    for (int i = 0; i < peers; i++) {
        SENT(ends[i], 0, SUCCESS);
        RECEIVED(ends[i], 0, SUCCESS);
        rig_fill(wanted, SIZE, (uint64_t)round << 16 | numbers[i] << 8 | host);
        SAME(ends[i]->data + SIZE, wanted, SIZE);
    }
}

int main(int argc, char **argv)
{
    char address[32];

    CHECK(argc == 4);
    int host = (int)strtol(argv[1], NULL, 10), hosts = (int)strtol(argv[2], NULL, 10);
    int rounds = (int)strtol(argv[3], NULL, 10);

    CHECK(hosts <= MAX_HOSTS);
    alarm(LIFE_SECONDS);
    rig_open(NULL);
    snprintf(address, sizeof(address), "10.0.0.%d", host);
    int listener = rig_listen(address, PORT);

    /* Each is started once those before it listen. */
    for (int other = 1; other < host; other++) {
        snprintf(address, sizeof(address), "10.0.0.%d", other);
        join(rig_dial(address, PORT), host);
    }
    while (peers < hosts - 1)
        join(rig_accept(listener), host);
    for (int round = 0; round < rounds; round++)
        exchange(host, round);
    printf("host%d verified %d peers\n", host, peers);
    return 0;
}
