/*
 * usage: verbs_transfer TYPES SEED OWN-ADDRESS PORT [SERVER]
 *
 * Moves seeded data from a client to a server with every operation of the QP types in TYPES (rc, uc
 * and ud), at sizes around the packet boundaries. Each side compares its whole buffer, the gaps
 * between messages included, with an image that it works out for itself.
 */
#include <arpa/inet.h>

#include "rig/rig.h"

#define BUFFER (3U << 20)
#define MAX_MESSAGES 48
#define ATOMICS 32

struct operation {
    const char *name, *types;
    enum ibv_wr_opcode opcode;
    enum ibv_wc_opcode sent, received; /* the latter is 0 if it takes no receive */
    bool immediate;
    unsigned flags;
};

static const struct operation operations[] = {
    {"send", "rc uc ud", IBV_WR_SEND, IBV_WC_SEND, IBV_WC_RECV},
    {"inline send", "rc uc ud", IBV_WR_SEND, IBV_WC_SEND, IBV_WC_RECV, false, IBV_SEND_INLINE},
    {"send with immediate", "rc uc ud", IBV_WR_SEND_WITH_IMM, IBV_WC_SEND, IBV_WC_RECV, true},
    {"write", "rc uc", IBV_WR_RDMA_WRITE, IBV_WC_RDMA_WRITE},
    {"inline write", "rc uc", IBV_WR_RDMA_WRITE, IBV_WC_RDMA_WRITE, 0, false, IBV_SEND_INLINE},
    {"write with immediate", "rc uc", IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WC_RDMA_WRITE,
     IBV_WC_RECV_RDMA_WITH_IMM, true},
    {"read", "rc", IBV_WR_RDMA_READ, IBV_WC_RDMA_READ},
};

struct message {
    size_t offset; /* in both buffers */
    uint32_t length;
};

static struct end *end;
static const struct operation *operation;
static struct message messages[MAX_MESSAGES];
static size_t message_count, used;
static uint8_t *image, *scratch;
static uint64_t seed;
static int control;
static bool client;

static uint32_t header(void)
{
    return !client && end->setup.type == IBV_QPT_UD ? RIG_GRH : 0;
}

static uint32_t longest(uint32_t mtu)
{
    if (operation->flags & IBV_SEND_INLINE)
        return end->setup.inline_bytes;
    if (end->setup.type == IBV_QPT_UD)
        return mtu;
    /* Nothing slows a UC sender down, so a message must fit the peer's queues. */
    return end->setup.type == IBV_QPT_UC ? 16 * mtu + 1 : BUFFER;
}

static void plan(void)
{
    uint32_t mtu = 128U << UTIL_MIN(rig_card(end).mtu, end->peer.mtu);
    const uint32_t boundaries[] = {1,       4,       63,       mtu - 3,  mtu,
                                   2 * mtu, 3 * mtu, 16 * mtu, 63 * mtu, 65536};

    message_count = used = 0;
    for (size_t i = 0; i <= 3 * UTIL_COUNT(boundaries); i++) {
        uint32_t length =
            i / 3 < UTIL_COUNT(boundaries) ? boundaries[i / 3] + i % 3 - 1 : (1U << 20) + 3;

        if (length > longest(mtu))
            continue;
        messages[message_count++] = (struct message){used + 1 + i % 8, length};
        used += length + RIG_GRH + 16;
    }
    CHECK(used <= BUFFER);
}

/*
 * Where this side holds a message. Two in three lie in two pieces, in the wrong order, except where
 * the peer addresses the memory.
 */
static int pieces(size_t index, struct ibv_sge list[2])
{
    struct message message = messages[index];
    uint32_t length = message.length + header();
    uint32_t cut = length / (client ? 3 : 2);

    if (index % 3 == 0 || cut <= header() || (!client && operation->received != IBV_WC_RECV)) {
        list[0] = rig_piece(end->mr, message.offset, length);
        return length ? 1 : 0;
    }
    list[0] = rig_piece(end->mr, message.offset + length - cut, cut);
    list[1] = rig_piece(end->mr, message.offset, length - cut);
    return 2;
}

static void lay_message(uint8_t *buffer, size_t index)
{
    struct ibv_sge list[2];
    const uint8_t *source = scratch;
    int count = pieces(index, list);

    rig_fill(scratch, messages[index].length, seed + index);
    for (int i = 0; i < count; i++) {
        size_t offset = list[i].addr - (uintptr_t)end->data;
        uint32_t skipped = i ? 0 : header();

        /* What a datagram's header area holds is not this program's subject. */
        memcpy(buffer + offset, end->data + offset, skipped);
        memcpy(buffer + offset + skipped, source, list[i].length - skipped);
        source += list[i].length - skipped;
    }
}

static void lay_out(uint8_t *buffer, bool with_messages)
{
    rig_fill(buffer, used, ~seed + client);
    for (size_t i = 0; with_messages && i < message_count; i++)
        lay_message(buffer, i);
}

static void post(size_t index)
{
    struct ibv_sge list[2];
    struct work work = {.op = operation->opcode,
                        .id = index,
                        .list = list,
                        .count = pieces(index, list),
                        .remote = messages[index].offset,
                        .flags = operation->flags,
                        .imm = seed + index};

    OK(client ? rig_send(end, work) : rig_receive(end, work));
}

static void complete(size_t index)
{
    if (client) {
        EQUAL(SENT(end, index, SUCCESS).opcode, operation->sent);
        return;
    }

    struct ibv_wc wc = RECEIVED(end, index, SUCCESS);

    EQUAL(wc.opcode, operation->received);
    EQUAL(wc.byte_len, messages[index].length + header());
    EQUAL(!!(wc.wc_flags & IBV_WC_WITH_IMM), operation->immediate);
    if (operation->immediate)
        EQUAL(ntohl(wc.imm_data), (uint32_t)(seed + index));
}

/* An empty Send, which arrives after all that was posted before it. */
static void mark(void)
{
    if (client) {
        POST(end, SEND, .id = MAX_MESSAGES);
        SENT(end, MAX_MESSAGES, SUCCESS);
    } else {
        RECEIVED(end, MAX_MESSAGES, SUCCESS);
    }
}

static void move(size_t first, size_t last)
{
    bool takes_part = client || operation->received;

    if (client)
        rig_meet(control);
    for (size_t i = first; takes_part && i < last; i++)
        post(i);
    if (!client) {
        RECEIVE(end, .id = MAX_MESSAGES, .local = BUFFER, .length = header());
        rig_meet(control);
    }
    for (size_t i = first; takes_part && i < last; i++)
        complete(i);
    mark();
}

static void run_operation(void)
{
    plan();
    lay_out(end->data, client != (operation->opcode == IBV_WR_RDMA_READ));

    size_t step = end->setup.type == IBV_QPT_RC ? message_count : 4;

    for (size_t first = 0; first < message_count; first += step)
        move(first, UTIL_MIN(first + step, message_count));
    lay_out(image, true);
    SAME(end->data, image, used);
}

/* Additions, swaps that match and swaps that do not, all on one word and all in flight at once. */
static void run_atomics(void)
{
    uint64_t *words = (uint64_t *)end->data, before[ATOMICS], state = seed;
    uint64_t value = words[0] = util_seeded(&state);

    if (!client)
        RECEIVE(end, .id = MAX_MESSAGES);
    rig_meet(control);
    for (size_t i = 0; i < ATOMICS; i++) {
        uint64_t operand = util_seeded(&state);

        if (client && i % 2)
            POST(end, ATOMIC_CMP_AND_SWP, .id = i, .local = 8 * i, .length = 8,
                 .operand = i % 4 == 1 ? value : ~value, .swap = operand);
        else if (client)
            POST(end, ATOMIC_FETCH_AND_ADD, .id = i, .local = 8 * i, .length = 8,
                 .operand = operand);
        before[i] = value;
        if (i % 4 != 3)
            value = i % 2 ? operand : value + operand;
    }
    for (size_t i = 0; client && i < ATOMICS; i++) {
        EQUAL(SENT(end, i, SUCCESS).opcode, i % 2 ? IBV_WC_COMP_SWAP : IBV_WC_FETCH_ADD);
        EQUAL(words[i], before[i]);
    }
    mark();
    if (!client)
        EQUAL(words[0], value);
    printf("rc atomics: %d verified\n", ATOMICS);
}

static void run_type(const char *name, enum ibv_qp_type type)
{
    /* The PSN wraps within the first operation. */
    end = rig_end(SETUP(.type = type, .depth = MAX_MESSAGES, .size = BUFFER + RIG_GRH,
                        .psn = 0xffffe0 - client, .timeout = 17));
    rig_connect_over(control, end);
    for (operation = operations; operation < operations + UTIL_COUNT(operations); operation++) {
        if (!strstr(operation->types, name))
            continue;
        seed += MAX_MESSAGES;
        printf("%s %s: ", name, operation->name);
        run_operation();
        printf("%zu verified\n", message_count);
    }
    if (type == IBV_QPT_RC)
        run_atomics();
    rig_meet(control);
}

int main(int argc, char **argv)
{
    if (argc != 5 && argc != 6) {
        fprintf(stderr, "usage: %s TYPES SEED OWN-ADDRESS PORT [SERVER]\n", argv[0]);
        return 2;
    }
    client = argc == 6;
    seed = strtoull(argv[2], NULL, 0);
    rig_open(argv[3]);
    control = client ? rig_dial(argv[5], argv[4]) : rig_accept(rig_listen(argv[3], argv[4]));
    image = rig_pages(BUFFER);
    scratch = rig_pages(BUFFER);
    if (strstr(argv[1], "rc"))
        run_type("rc", IBV_QPT_RC);
    if (strstr(argv[1], "uc"))
        run_type("uc", IBV_QPT_UC);
    if (strstr(argv[1], "ud"))
        run_type("ud", IBV_QPT_UD);
    rig_close();
    return 0;
}
