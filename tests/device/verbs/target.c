/*
 * usage: verbs_target rc|uc|ud PEER-ADDRESS
 *
 * A QP for hand-made packets. It prints its numbers and keys as a line of JSON, and on SIGUSR1
 * another with its state, its completions and its memory. All that memory starts as zeros.
 */
#include <inttypes.h>
#include <signal.h>
#include <unistd.h>

#include "rig/rig.h"

/* The regions cover the second of four blocks. The receive lies in the last. */
#define BLOCK 4096
#define PEER_QP 0x77
#define PEER_PSN 0x1000

static uint32_t key(struct end *end, struct ibv_pd *pd, unsigned access)
{
    return rig_mr(pd, end->data + BLOCK, BLOCK, access)->rkey;
}

static void report(struct end *end)
{
    struct ibv_wc wc;

    printf("{\"state\": %d, \"completions\": [", rig_state(end));
    for (int i = 0; ibv_poll_cq(end->recv_cq, 1, &wc) == 1; i++)
        printf("%s[%d, %" PRIu32 "]", i ? ", " : "", wc.status, wc.status ? 0 : wc.byte_len);
    printf("], \"memory\": \"");
    for (size_t i = 0; i < end->setup.size; i++)
        printf("%02x", end->data[i]);
    printf("\"}\n");
}

int main(int argc, char **argv)
{
    sigset_t signals;

    CHECK(argc == 3);
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    OK(sigprocmask(SIG_BLOCK, &signals, NULL));
    rig_open(NULL);

    enum ibv_qp_type type = !strcmp(argv[1], "rc")   ? IBV_QPT_RC
                            : !strcmp(argv[1], "uc") ? IBV_QPT_UC
                                                     : IBV_QPT_UD;
    struct end *end = rig_end(SETUP(.type = type, .size = 4 * BLOCK));

    rig_connect(end, (struct card){.gid = rig_parse_gid(argv[2]),
                                   .qp = PEER_QP,
                                   .psn = PEER_PSN,
                                   .mtu = IBV_MTU_512});
    RECEIVE(end, .local = 3 * BLOCK, .length = BLOCK / 2);
    printf("{\"qp\": %" PRIu32 ", \"address\": %" PRIuPTR ", \"rkey\": %" PRIu32
           ", \"local_only\": %" PRIu32 ", \"other_pd\": %" PRIu32 "}\n",
           end->qp->qp_num, (uintptr_t)end->data + BLOCK, key(end, rig.pd, RIG_ACCESS),
           key(end, rig.pd, IBV_ACCESS_LOCAL_WRITE), key(end, rig_pd(), RIG_ACCESS));
    EQUAL(TEMP_FAILURE_RETRY(sigtimedwait(&signals, NULL, &(struct timespec){.tv_sec = 600})),
          SIGUSR1);
    report(end);
    rig_close();
    return 0;
}
