/*
 * Sends messages, given in hexadecimal, on an RDMA connection: iser_raw HOST PORT MESSAGE...
 * After each it prints the answer; or "closed", and ends. A message after '+' expects no answer.
 * One after 'w' gets the Write STag of 512 bytes of A and 512 of B. So does one after 's', and the
 * program stops itself before and after it sends that.
 */
#include <endian.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SIZE 16384

static uint8_t memory[2][SIZE], exposed[1024];

static void check(bool good, const char *what)
{
    if (good)
        return;
    perror(what);
    exit(1);
}

static void stop(const char *when)
{
    fprintf(stderr, "stopping %s\n", when);
    raise(SIGSTOP);
}

static bool await_answer(struct rdma_cm_id *id, struct ibv_wc *wc)
{
    struct pollfd disconnection = {id->channel->fd, POLLIN, 0};

    for (int waited = 0; waited < 60000; waited++) {
        int ended = poll(&disconnection, 1, 1);

        if (ibv_poll_cq(id->recv_cq, 1, wc) > 0)
            return wc->status == IBV_WC_SUCCESS;
        if (ended)
            return false;
    }
    fputs("neither an answer nor a disconnection came\n", stderr);
    exit(1);
}

int main(int argc, char **argv)
{
    struct rdma_addrinfo hints = {.ai_port_space = RDMA_PS_TCP}, *found;
    struct ibv_qp_init_attr attributes = {.cap = {4, 4, 1, 1}, .sq_sig_all = 1};
    struct rdma_conn_param parameters = {
        .responder_resources = 4, .initiator_depth = 1, .retry_count = 7, .rnr_retry_count = 7};
    struct rdma_cm_id *id;
    struct ibv_wc wc;

    check(argc > 3 && !rdma_getaddrinfo(argv[1], argv[2], &hints, &found), "rdma_getaddrinfo");
    check(!rdma_create_ep(&id, found, NULL, &attributes), "rdma_create_ep");
    struct ibv_mr *region = rdma_reg_msgs(id, memory, sizeof(memory));
    check(region && !rdma_post_recv(id, NULL, memory[1], SIZE, region), "rdma_post_recv");
    check(!rdma_connect(id, &parameters), "rdma_connect");
    memset(exposed, 'A', 512);
    memset(exposed + 512, 'B', 512);
    struct ibv_mr *readable = rdma_reg_read(id, exposed, sizeof(exposed));
    check(readable, "rdma_reg_read");
    for (int i = 3; i < argc; i++) {
        bool stops = argv[i][0] == 's', tagged = stops || argv[i][0] == 'w';
        const char *digits = argv[i] + (argv[i][0] == '+' || tagged);
        size_t length = strnlen(digits, 2 * SIZE) / 2;

        for (size_t j = 0; j < length; j++)
            memory[0][j] =
                (uint8_t)strtoul((char[]){digits[2 * j], digits[2 * j + 1], 0}, NULL, 16);
        if (tagged) {
            memcpy(memory[0] + 4, &(uint32_t){htobe32(readable->rkey)}, 4);
            memcpy(memory[0] + 8, &(uint64_t){htobe64((uintptr_t)exposed)}, 8);
        }
        if (stops)
            stop("before");
        check(!rdma_post_send(id, NULL, memory[0], length, region, 0), "rdma_post_send");
        check(rdma_get_send_comp(id, &wc) == 1, "rdma_get_send_comp");
        if (stops)
            stop("after");
        if (argv[i][0] == '+')
            continue;
        if (wc.status != IBV_WC_SUCCESS || !await_answer(id, &wc)) {
            puts("closed");
            break;
        }
        for (uint32_t j = 0; j < wc.byte_len; j++)
            printf("%02x", memory[1][j]);
        putchar('\n');
        check(!rdma_post_recv(id, NULL, memory[1], SIZE, region), "rdma_post_recv");
    }
    rdma_disconnect(id);
    rdma_dereg_mr(readable);
    rdma_dereg_mr(region);
    rdma_destroy_ep(id);
    rdma_freeaddrinfo(found);
    return 0;
}
