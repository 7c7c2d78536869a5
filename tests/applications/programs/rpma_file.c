/*
 * usage: rpma_file OWN-ADDRESS FILE            serves FILE's memory to one client
 *        rpma_file OWN-ADDRESS FILE SERVER     writes FILE there, flushes it, and reads it back
 */
#include <fcntl.h>
#include <librpma.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "harness/check.h"

#define PORT "7204"
#define OK(call) CHECK((call) == 0)

static struct rpma_peer *peer;
static struct rpma_conn *connection;

static void expect_event(enum rpma_conn_event wanted)
{
    enum rpma_conn_event event;

    OK(rpma_conn_next_event(connection, &event));
    CHECK(event == wanted);
}

static void expect_completion(void)
{
    struct rpma_cq *cq;
    struct ibv_wc wc;

    OK(rpma_conn_get_cq(connection, &cq));
    while (rpma_cq_get_wc(cq, 1, &wc, NULL) == RPMA_E_NO_COMPLETION)
        CHECK(rpma_cq_wait(cq) != RPMA_E_PROVIDER);
    CHECK(wc.status == IBV_WC_SUCCESS);
}

static void serve(const char *address, void *memory, size_t size)
{
    struct rpma_mr_local *region;
    struct rpma_conn_req *request;
    struct rpma_ep *listener;
    char descriptor[64];
    size_t length;

    OK(rpma_mr_reg(peer, memory, size,
                   RPMA_MR_USAGE_WRITE_DST | RPMA_MR_USAGE_READ_SRC |
                       RPMA_MR_USAGE_FLUSH_TYPE_VISIBILITY,
                   &region));
    OK(rpma_mr_get_descriptor_size(region, &length));
    CHECK(length <= sizeof(descriptor));
    OK(rpma_mr_get_descriptor(region, descriptor));
    OK(rpma_ep_listen(peer, address, PORT, &listener));
    puts("listening");
    fflush(stdout);
    OK(rpma_ep_next_conn_req(listener, NULL, &request));
    OK(rpma_conn_req_connect(
        &request, &(struct rpma_conn_private_data){descriptor, (uint8_t)length}, &connection));
    expect_event(RPMA_CONN_ESTABLISHED);
    expect_event(RPMA_CONN_CLOSED);
    OK(rpma_conn_disconnect(connection));
    OK(rpma_conn_delete(&connection));
    OK(rpma_ep_shutdown(&listener));
    OK(rpma_mr_dereg(&region));
}

static void write_and_read(const char *server, void *memory, size_t size)
{
    void *copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct rpma_mr_local *source, *sink;
    struct rpma_conn_private_data offer;
    struct rpma_conn_req *request;
    struct rpma_mr_remote *remote;

    OK(rpma_mr_reg(peer, memory, size, RPMA_MR_USAGE_WRITE_SRC, &source));
    OK(rpma_mr_reg(peer, copy, size, RPMA_MR_USAGE_READ_DST, &sink));
    OK(rpma_conn_req_new(peer, server, PORT, NULL, &request));
    OK(rpma_conn_req_connect(&request, NULL, &connection));
    expect_event(RPMA_CONN_ESTABLISHED);
    OK(rpma_conn_get_private_data(connection, &offer));
    OK(rpma_mr_remote_from_descriptor(offer.ptr, offer.len, &remote));
    OK(rpma_write(connection, remote, 0, source, 0, size, RPMA_F_COMPLETION_ON_ERROR, NULL));
    OK(rpma_flush(connection, remote, 0, size, RPMA_FLUSH_TYPE_VISIBILITY, RPMA_F_COMPLETION_ALWAYS,
                  NULL));
    expect_completion();
    OK(rpma_read(connection, sink, 0, remote, 0, size, RPMA_F_COMPLETION_ALWAYS, NULL));
    expect_completion();
    OK(memcmp(copy, memory, size));
    OK(rpma_conn_disconnect(connection));
    expect_event(RPMA_CONN_CLOSED);
    OK(rpma_conn_delete(&connection));
    OK(rpma_mr_remote_delete(&remote));
    OK(rpma_mr_dereg(&source));
    OK(rpma_mr_dereg(&sink));
}

int main(int argc, char **argv)
{
    struct ibv_context *context;

    CHECK(argc == 3 || argc == 4);
    int file = open(argv[2], O_RDWR);

    CHECK(file >= 0);
    size_t size = (size_t)lseek(file, 0, SEEK_END);
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);

    CHECK(memory != MAP_FAILED);
    OK(rpma_utils_get_ibv_context(argv[1], RPMA_UTIL_IBV_CONTEXT_LOCAL, &context));
    OK(rpma_peer_new(context, &peer));
    if (argc == 3)
        serve(argv[1], memory, size);
    else
        write_and_read(argv[3], memory, size);
    OK(rpma_peer_delete(&peer));
    return 0;
}
