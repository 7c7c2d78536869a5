/*
 * Makes one librdmacm call for each line of input, and answers with one line of JSON that has at
 * least "errno". Channels and ids are small numbers. It runs on any RDMA device.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SLOTS = 2048,
    WORDS = 10,
    MESSAGE = 64,
    GRH = 40,
    SYNCHRONOUS = -1
};

struct slot {
    struct rdma_cm_id *id;
    struct ibv_mr *mr;
    struct rdma_ud_param destination;
    char in[GRH + MESSAGE], out[MESSAGE];
};

static struct rdma_event_channel *channels[SLOTS];
static struct slot slots[SLOTS];
static int channel_count, slot_count;
static char *word[WORDS];

static int number(int index)
{
    return word[index] ? (int)strtol(word[index], NULL, 0) : 0;
}

static struct slot *slot(void)
{
    return &slots[number(1)];
}

static struct rdma_event_channel *channel_at(int index)
{
    return number(index) == SYNCHRONOUS ? NULL : channels[number(index)];
}

/* An address and a port, from two words; NULL for "-". */
static struct sockaddr *address_at(int index)
{
    static struct sockaddr_storage storage[WORDS];
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST}, *found;

    if (getaddrinfo(word[index], word[index + 1], &hints, &found))
        return NULL;
    memcpy(&storage[index], found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    return (struct sockaddr *)&storage[index];
}

static void print_address(const char *key, const struct sockaddr *address)
{
    char host[NI_MAXHOST] = "", port[NI_MAXSERV] = "0";

    getnameinfo(address, sizeof(struct sockaddr_in6), host, sizeof(host), port, sizeof(port),
                NI_NUMERICHOST | NI_NUMERICSERV);
    printf("\"%s\": [\"%s\", %s], ", key, host, port);
}

/* Byte i of private data is i + 1. */
static const uint8_t *private_data(void)
{
    static uint8_t data[256];

    for (size_t i = 0; i < sizeof(data); i++)
        data[i] = i + 1;
    return data;
}

static int adopt(struct rdma_cm_id *id)
{
    slots[slot_count].id = id;
    id->context = &slots[slot_count];
    return slot_count++;
}

static int do_channel(void)
{
    channels[channel_count] = rdma_create_event_channel();
    printf("\"channel\": %d, ", channel_count);
    return channels[channel_count++] ? 0 : -1;
}

static int do_close(void)
{
    rdma_destroy_event_channel(channel_at(1));
    return 0;
}

static int do_id(void)
{
    struct rdma_cm_id *id;

    if (rdma_create_id(channel_at(1), &id, NULL, number(2)))
        return -1;
    printf("\"id\": %d, ", adopt(id));
    return 0;
}

static int do_destroy(void)
{
    if (slot()->id->qp)
        rdma_destroy_qp(slot()->id);
    if (slot()->mr)
        rdma_dereg_mr(slot()->mr);
    return rdma_destroy_id(slot()->id);
}

static int do_bind(void)
{
    return rdma_bind_addr(slot()->id, address_at(2));
}

static int do_resolve(void)
{
    return rdma_resolve_addr(slot()->id, address_at(5), address_at(2), number(4));
}

static int do_route(void)
{
    return rdma_resolve_route(slot()->id, 2000);
}

static int do_listen(void)
{
    return rdma_listen(slot()->id, number(2));
}

static int do_qp(void)
{
    struct slot *own = slot();
    struct ibv_qp_init_attr attr = {.cap = {4, 4, 1, 1, 0}, .qp_type = own->id->qp_type};

    if (rdma_create_qp(own->id, NULL, &attr))
        return -1;
    own->mr = rdma_reg_msgs(own->id, own, sizeof(*own));
    printf("\"qp\": %u, ", own->id->qp->qp_num);
    return own->mr ? rdma_post_recv(own->id, NULL, own->in, sizeof(own->in), own->mr) : -1;
}

/* LENGTH RESPONDER_RESOURCES INITIATOR_DEPTH QP_NUMBER */
static struct rdma_conn_param *parameters(void)
{
    static struct rdma_conn_param made;

    made = (struct rdma_conn_param){
        .private_data = private_data(),
        .private_data_len = number(2),
        .responder_resources = number(3),
        .initiator_depth = number(4),
        .qp_num = number(5),
        .retry_count = 6,
        .rnr_retry_count = 7,
    };
    return &made;
}

static int do_connect(void)
{
    return rdma_connect(slot()->id, parameters());
}

static int do_accept(void)
{
    return rdma_accept(slot()->id, parameters());
}

static int do_reject(void)
{
    return rdma_reject(slot()->id, private_data(), number(2));
}

static int do_establish(void)
{
    return rdma_establish(slot()->id);
}

static int do_notify(void)
{
    return rdma_notify(slot()->id, IBV_EVENT_COMM_EST);
}

static int do_disconnect(void)
{
    return rdma_disconnect(slot()->id);
}

static int do_migrate(void)
{
    return rdma_migrate_id(slot()->id, channel_at(2));
}

/* NAME VALUE SIZE */
static int do_option(void)
{
    int value = number(3);
    uint8_t byte = value;

    return rdma_set_option(slot()->id, RDMA_OPTION_ID, number(2),
                           number(4) == 1 ? (void *)&byte : &value, number(4));
}

static int do_join(void)
{
    return rdma_join_multicast(slot()->id, address_at(2), slot());
}

static int do_leave(void)
{
    return rdma_leave_multicast(slot()->id, address_at(2));
}

static void print_event(struct rdma_cm_event *event)
{
    const struct rdma_conn_param *offer = &event->param.conn;

    if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
        adopt(event->id);
    struct slot *own = event->id->context;
    printf("\"event\": \"%s\", \"status\": %d, \"id\": %td, ",
           rdma_event_str(event->event) + strlen("RDMA_CM_EVENT_"), event->status, own - slots);
    if (event->id->qp_type == IBV_QPT_UD) {
        own->destination = event->param.ud;
        printf("\"qp\": %u, \"qkey\": %u, ", event->param.ud.qp_num, event->param.ud.qkey);
    } else {
        printf("\"qp\": %u, \"responder_resources\": %u, \"initiator_depth\": %u, ", offer->qp_num,
               offer->responder_resources, offer->initiator_depth);
    }
    printf("\"private\": \"");
    for (unsigned i = 0; i < offer->private_data_len; i++)
        printf("%02x", ((const uint8_t *)offer->private_data)[i]);
    printf("\", ");
}

/* CHANNEL MILLISECONDS */
static int do_event(void)
{
    struct pollfd wanted = {.fd = channel_at(1)->fd, .events = POLLIN};
    struct rdma_cm_event *event;

    fcntl(wanted.fd, F_SETFL, O_NONBLOCK);
    printf("\"readable\": %d, ", poll(&wanted, 1, number(2)));
    if (rdma_get_cm_event(channel_at(1), &event))
        return -1;
    print_event(event);
    return rdma_ack_cm_event(event);
}

static int do_readable(void)
{
    struct pollfd wanted = {.fd = channel_at(1)->fd, .events = POLLIN};

    printf("\"readable\": %d, ", poll(&wanted, 1, number(2)));
    return 0;
}

static void print_attributes(const struct ibv_qp_attr *attr)
{
    printf("\"state\": %d, \"dest_qp\": %u, \"rq_psn\": %u, \"sq_psn\": %u, \"mtu\": %d, "
           "\"timeout\": %u, \"traffic_class\": %u, \"max_rd_atomic\": %u, "
           "\"max_dest_rd_atomic\": %u, \"retry_cnt\": %u, ",
           attr->qp_state, attr->dest_qp_num, attr->rq_psn, attr->sq_psn, 128 << attr->path_mtu,
           attr->timeout, attr->ah_attr.grh.traffic_class, attr->max_rd_atomic,
           attr->max_dest_rd_atomic, attr->retry_cnt);
}

static int do_info(void)
{
    struct rdma_cm_id *id = slot()->id;
    struct ibv_qp_init_attr init;
    struct ibv_qp_attr attr;

    print_address("local", rdma_get_local_addr(id));
    print_address("peer", rdma_get_peer_addr(id));
    printf("\"src_port\": %u, \"device\": %d, ", ntohs(rdma_get_src_port(id)), id->verbs != NULL);
    if (id->qp && !ibv_query_qp(id->qp, &attr, IBV_QP_STATE, &init))
        print_attributes(&attr);
    return 0;
}

static int do_attributes(void)
{
    struct ibv_qp_attr attr = {.qp_state = number(2)};
    int mask;

    if (rdma_init_qp_attr(slot()->id, &attr, &mask))
        return -1;
    print_attributes(&attr);
    return 0;
}

/* A datagram goes where the id's last event pointed. */
static int do_send(void)
{
    struct slot *own = slot();
    struct ibv_ah *ah = NULL;
    struct ibv_wc wc;

    snprintf(own->out, sizeof(own->out), "%s", word[2]);
    if (own->id->qp_type == IBV_QPT_UD)
        ah = ibv_create_ah(own->id->pd, &own->destination.ah_attr);
    if (ah ? rdma_post_ud_send(own->id, NULL, own->out, MESSAGE, own->mr, IBV_SEND_SIGNALED, ah,
                               own->destination.qp_num)
           : rdma_post_send(own->id, NULL, own->out, MESSAGE, own->mr, IBV_SEND_SIGNALED))
        return -1;
    if (rdma_get_send_comp(own->id, &wc) != 1)
        return -1;
    printf("\"status\": %d, ", wc.status);
    return ah ? ibv_destroy_ah(ah) : 0;
}

static int do_receive(void)
{
    struct slot *own = slot();
    struct ibv_wc wc;

    if (rdma_get_recv_comp(own->id, &wc) != 1)
        return -1;
    printf("\"status\": %d, \"text\": \"%s\", ", wc.status,
           own->in + (own->id->qp_type == IBV_QPT_UD ? GRH : 0));
    return wc.status ? 0 : rdma_post_recv(own->id, NULL, own->in, sizeof(own->in), own->mr);
}

/* TYPE ADDRESS PORT REUSE: the program's own socket, bound. */
static int do_socket(void)
{
    struct sockaddr *address = address_at(2);
    int fd = socket(address->sa_family, number(1), 0), reuse = number(4);

    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof(reuse));
    printf("\"fd\": %d, ", fd);
    return bind(fd, address, sizeof(struct sockaddr_in6));
}

static int do_socket_listen(void)
{
    return listen(number(1), 64);
}

static int do_socket_connect(void)
{
    return connect(number(1), address_at(2), sizeof(struct sockaddr_in6));
}

static int do_socket_send(void)
{
    return send(number(1), "x", 1, 0) == 1 ? 0 : -1;
}

/* Takes one connection or datagram. */
static int do_socket_take(void)
{
    char byte;

    return accept(number(1), NULL, NULL) >= 0 || recv(number(1), &byte, 1, 0) == 1 ? 0 : -1;
}

static int do_socket_close(void)
{
    return close(number(1));
}

#define COMMAND(name)    \
    {                    \
#name, do_##name \
    }

static const struct {
    const char *name;
    int (*run)(void);
} commands[] = {
    COMMAND(channel),        COMMAND(close),       COMMAND(id),
    COMMAND(destroy),        COMMAND(bind),        COMMAND(resolve),
    COMMAND(route),          COMMAND(listen),      COMMAND(qp),
    COMMAND(connect),        COMMAND(accept),      COMMAND(reject),
    COMMAND(establish),      COMMAND(notify),      COMMAND(disconnect),
    COMMAND(migrate),        COMMAND(option),      COMMAND(join),
    COMMAND(leave),          COMMAND(event),       COMMAND(readable),
    COMMAND(info),           COMMAND(attributes),  COMMAND(send),
    COMMAND(receive),        COMMAND(socket),      COMMAND(socket_listen),
    COMMAND(socket_connect), COMMAND(socket_send), COMMAND(socket_take),
    COMMAND(socket_close),
};

static int run(const char *name)
{
    for (size_t i = 0; name && i < sizeof(commands) / sizeof(commands[0]); i++)
        if (!strcmp(name, commands[i].name))
            return commands[i].run() ? errno : 0;
    return ENOEXEC;
}

int main(void)
{
    char line[256];

    while (fgets(line, sizeof(line), stdin) && slot_count < SLOTS && channel_count < SLOTS) {
        for (int i = 0; i < WORDS; i++)
            word[i] = strtok(i ? NULL : line, " \n");
        printf("{");
        printf("\"errno\": %d}\n", run(word[0]));
        fflush(stdout);
    }
    /* Like a program that crashes, it leaves its ids as they are. */
    _exit(0);
}
