/*
 * iwarp_actor HOST PORT: one RDMA connection on plain verbs, worked by remote control. It calls the
 * test on that TCP port, and answers each line from there with one line.
 */
#include <err.h>
#include <errno.h>
#include <inttypes.h>
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum {
    SIZE = 16 << 20,
    DEPTH = 256,
    PATIENCE = 100, /* seconds */
    RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
             IBV_ACCESS_REMOTE_ATOMIC,
};

static struct rdma_event_channel *channel;
static struct rdma_cm_id *listener, *id;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static uint8_t *memory;

static void *made(void *object)
{
    if (!object)
        err(1, "a call failed");
    return object;
}

static char *word(void)
{
    char *next = strtok(NULL, " \n");

    return next ? next : "";
}

static uint64_t number(void)
{
    return strtoull(word(), NULL, 0);
}

static int digit(char character)
{
    return character <= '9' ? character - '0' : character - 'a' + 10;
}

static size_t read_hex(uint8_t *to)
{
    const char *text = word();
    size_t count = strlen(text) / 2;

    for (size_t i = 0; i < count; i++)
        to[i] = (uint8_t)(digit(text[2 * i]) << 4 | digit(text[2 * i + 1]));
    return count;
}

static void print_hex(const uint8_t *bytes, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        putchar_unlocked("0123456789abcdef"[bytes[i] >> 4]);
        putchar_unlocked("0123456789abcdef"[bytes[i] & 15]);
    }
}

static void print_errno(int result)
{
    printf("%d", result ? errno : 0);
}

static struct sockaddr *address_of(const char *host, const char *port)
{
    static struct sockaddr_storage address;
    struct addrinfo *found;

    if (getaddrinfo(host, port, &(struct addrinfo){.ai_flags = AI_NUMERICHOST}, &found))
        errx(1, "%s is no address", host);
    memcpy(&address, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    return (struct sockaddr *)&address;
}

static struct sockaddr *read_address(void)
{
    const char *host = word();

    return address_of(host, word());
}

static void make_qp(void)
{
    if (!pd) {
        pd = made(ibv_alloc_pd(id->verbs));
        cq = made(ibv_create_cq(id->verbs, 4 * DEPTH, NULL, NULL, 0));
        mr = made(ibv_reg_mr(pd, memory, SIZE, RIGHTS));
    }
    if (rdma_create_qp(id, pd,
                       &(struct ibv_qp_init_attr){.send_cq = cq,
                                                  .recv_cq = cq,
                                                  .cap = {DEPTH, DEPTH, 2, 2, 0},
                                                  .qp_type = IBV_QPT_RC}))
        err(1, "rdma_create_qp");
}

static void do_listen(void)
{
    if (rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP) ||
        rdma_bind_addr(listener, read_address()) || rdma_listen(listener, (int)number()))
        err(1, "listen");
    printf("%u", be16toh(rdma_get_src_port(listener)));
}

static void skip_event(enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;

    if (rdma_get_cm_event(channel, &event) || event->event != type)
        errx(1, "expected %s", rdma_event_str(type));
    rdma_ack_cm_event(event);
}

/* resolve HOST PORT [SOURCE_PORT]; a source port is for IPv4. */
static void do_resolve(void)
{
    struct sockaddr *peer = read_address();
    struct sockaddr_in source = {.sin_family = AF_INET, .sin_port = htobe16((uint16_t)number())};

    if (rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) ||
        rdma_resolve_addr(id, source.sin_port ? (struct sockaddr *)&source : NULL, peer,
                          PATIENCE * 1000))
        err(1, "resolve");
    skip_event(RDMA_CM_EVENT_ADDR_RESOLVED);
    rdma_resolve_route(id, PATIENCE * 1000);
    skip_event(RDMA_CM_EVENT_ROUTE_RESOLVED);
    make_qp();
}

static void do_event(void)
{
    struct rdma_cm_event *event;

    if (rdma_get_cm_event(channel, &event))
        err(1, "rdma_get_cm_event");
    printf("%s %d %u %u x", rdma_event_str(event->event) + strlen("RDMA_CM_EVENT_"), event->status,
           event->param.conn.responder_resources, event->param.conn.initiator_depth);
    print_hex(event->param.conn.private_data, event->param.conn.private_data_len);
    if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
        id = event->id;
        make_qp();
    }
    rdma_ack_cm_event(event);
}

static struct rdma_conn_param *read_offer(void)
{
    static uint8_t data[256];
    static struct rdma_conn_param offer = {.private_data = data};

    offer.responder_resources = (uint8_t)number();
    offer.initiator_depth = (uint8_t)number();
    offer.private_data_len = (uint8_t)read_hex(data);
    return &offer;
}

static void do_connect(void)
{
    print_errno(rdma_connect(id, read_offer()));
}

static void do_accept(void)
{
    print_errno(rdma_accept(id, read_offer()));
}

static void do_reject(void)
{
    uint8_t data[256];
    size_t length = read_hex(data);

    print_errno(rdma_reject(id, data, (uint8_t)length));
}

static void do_disconnect(void)
{
    print_errno(rdma_disconnect(id));
}

static void do_destroy(void)
{
    rdma_destroy_qp(id);
    print_errno(rdma_destroy_id(id));
}

static void do_region(void)
{
    printf("%" PRIuPTR " %u", (uintptr_t)memory, mr->rkey);
}

/* Registers the memory once more: with these rights, and in another PD if asked. */
static void do_register(void)
{
    int rights = (int)number();
    struct ibv_pd *domain = number() ? made(ibv_alloc_pd(id->verbs)) : pd;

    printf("%u", ((struct ibv_mr *)made(ibv_reg_mr(domain, memory, SIZE, rights)))->rkey);
}

/* Binds a window of type 2 to the first page. */
static void do_window(void)
{
    struct ibv_mw *window = made(ibv_alloc_mw(pd, IBV_MW_TYPE_2));
    struct ibv_mr *base = made(ibv_reg_mr(pd, memory, SIZE, RIGHTS | IBV_ACCESS_MW_BIND));
    struct ibv_send_wr *bad,
        wr = {
            .opcode = IBV_WR_BIND_MW,
            .send_flags = IBV_SEND_SIGNALED,
            .bind_mw = {window,
                        ibv_inc_rkey(window->rkey),
                        {base, (uintptr_t)memory, 4096, IBV_ACCESS_REMOTE_WRITE}},
        };

    if (ibv_post_send(id->qp, &wr, &bad))
        errx(1, "cannot bind");
    printf("%u", wr.bind_mw.rkey);
}

static void do_put(void)
{
    read_hex(memory + number());
}

static void do_get(void)
{
    const uint8_t *start = memory + number();

    print_hex(start, number());
}

static void do_unmap(void)
{
    uint8_t *start = memory + number();

    print_errno(mprotect(start, number(), PROT_NONE));
}

static struct ibv_sge read_sge(void)
{
    struct ibv_sge sge = {.addr = (uintptr_t)memory + number(), .lkey = mr->lkey};

    sge.length = (uint32_t)number();
    return sge;
}

static void do_recv(void)
{
    struct ibv_sge sge = read_sge();
    struct ibv_recv_wr *bad;

    printf("%d", ibv_post_recv(id->qp, &(struct ibv_recv_wr){.sg_list = &sge, .num_sge = 1}, &bad));
}

/* post OPCODE FLAGS OFFSET LENGTH ADDRESS RKEY A B; A is also the immediate data, or the key. */
static void do_post(void)
{
    struct ibv_send_wr *bad, wr = {.opcode = number()};

    wr.send_flags = (unsigned)number();

    struct ibv_sge sge = read_sge();

    wr.sg_list = &sge;
    wr.num_sge = sge.length > 0;
    wr.wr.rdma.remote_addr = number();
    wr.wr.rdma.rkey = (uint32_t)number();

    uint64_t a = number();

    wr.invalidate_rkey = wr.opcode == IBV_WR_SEND_WITH_INV ? (uint32_t)a : htobe32((uint32_t)a);
    if (wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        wr.wr.atomic.rkey = wr.wr.rdma.rkey;
        wr.wr.atomic.compare_add = a;
        wr.wr.atomic.swap = number();
    }
    printf("%d", ibv_post_send(id->qp, &wr, &bad));
}

/* COUNT LENGTH DISCONNECT: posts Sends with no pause between them, and then perhaps disconnects. */
static void do_burst(void)
{
    uint64_t count = number();
    struct ibv_sge sge = {(uintptr_t)memory, (uint32_t)number(), mr->lkey};
    struct ibv_send_wr *bad,
        wr = {
            .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
    int error = 0;

    while (count-- && !error)
        error = ibv_post_send(id->qp, &wr, &bad);
    printf("%d", error || (number() && rdma_disconnect(id)));
}

static void do_poll(void)
{
    time_t limit = time(NULL) + PATIENCE;
    struct ibv_wc wc;

    while (ibv_poll_cq(cq, 1, &wc) != 1) {
        if (time(NULL) > limit)
            errx(1, "no completion came");
        usleep(500);
    }
    printf("%d %d %u %u %u", wc.status, wc.opcode, wc.byte_len, wc.wc_flags,
           wc.wc_flags & IBV_WC_WITH_IMM ? be32toh(wc.imm_data) : wc.invalidated_rkey);
}

static void do_async(void)
{
    struct ibv_async_event event;

    if (ibv_get_async_event(id->verbs, &event))
        err(1, "ibv_get_async_event");
    printf("%d", event.event_type);
    ibv_ack_async_event(&event);
}

static const struct {
    const char *name;
    void (*run)(void);
} commands[] = {
    {"listen", do_listen},
    {"resolve", do_resolve},
    {"event", do_event},
    {"connect", do_connect},
    {"accept", do_accept},
    {"reject", do_reject},
    {"disconnect", do_disconnect},
    {"destroy", do_destroy},
    {"region", do_region},
    {"register", do_register},
    {"window", do_window},
    {"put", do_put},
    {"get", do_get},
    {"unmap", do_unmap},
    {"recv", do_recv},
    {"post", do_post},
    {"poll", do_poll},
    {"burst", do_burst},
    {"async", do_async},
};

int main(int argc, char **argv)
{
    if (argc != 3)
        errx(2, "usage: iwarp_actor HOST PORT");

    struct sockaddr *test = address_of(argv[1], argv[2]);
    int control = socket(test->sa_family, SOCK_STREAM, 0);
    char *line = NULL;
    size_t size = 0;

    if (connect(control, test, sizeof(struct sockaddr_storage)) < 0)
        err(1, "connect");
    dup2(control, STDIN_FILENO);
    dup2(control, STDOUT_FILENO);
    memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    channel = made(rdma_create_event_channel());
    while (getline(&line, &size, stdin) > 0) {
        const char *name = strtok(line, " \n");

        for (size_t i = 0; name && i < sizeof(commands) / sizeof(commands[0]); i++)
            if (strcmp(name, commands[i].name) == 0)
                commands[i].run();
        putchar('\n');
        fflush(stdout);
    }
    free(line);
    return 0;
}
