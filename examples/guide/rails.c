/*
 * A transfer that moves to the second rail when the first fails, and back when that returns. The
 * client sends numbered blocks, and ends the transfer a while after it has come back.
 */
#include "work.h"

enum {
    WORDS = 32768,
    BLOCKS_BETWEEN_LINES = 20,
    SILENCE_MS = 10000,
};

static struct {
    struct {
        uint32_t number, last, words[WORDS];
    } block;
    uint32_t reply;
} memory;

static uint32_t word(uint32_t block, uint32_t index)
{
    return htobe32((block * WORDS + index) * 2654435761U);
}

/* A region belongs to a PD, and so to one device: each connection registers the memory anew. */
static struct ibv_mr *register_for(struct end *end)
{
    return register_memory(end, &memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE);
}

/* The QP goes first, since it may still be using the memory. */
static void abandon(struct end *end, struct ibv_mr *mr)
{
    rdma_destroy_qp(end->id);
    check_verb(ibv_dereg_mr(mr), "ibv_dereg_mr");
    check_verb(ibv_destroy_cq(end->cq), "ibv_destroy_cq");
    check_verb(ibv_destroy_comp_channel(end->completions), "ibv_destroy_comp_channel");
    check_verb(ibv_dealloc_pd(end->pd), "ibv_dealloc_pd");
    check(!rdma_destroy_id(end->id), "rdma_destroy_id");
    rdma_destroy_event_channel(end->events);
}

/* The server */

/* Takes blocks until the last has come (true), or the client asks for a new connection (false). */
static bool take_blocks(struct end *end, struct ibv_mr *mr, int listener_fd, uint32_t *next)
{
    struct pollfd request = {.fd = listener_fd, .events = POLLIN};
    struct ibv_send_wr reply = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
    struct ibv_wc wc;

    for (int count = 0; poll(&request, 1, !count) == 0;) {
        count = ibv_poll_cq(end->cq, 1, &wc);
        check(count >= 0, "ibv_poll_cq");
        if (!count || wc.status != IBV_WC_SUCCESS || wc.opcode != IBV_WC_RECV)
            continue;
        if (wc.byte_len != sizeof(memory.block) || be32toh(memory.block.number) != *next)
            errx(1, "block %u is missing or cut short", *next);
        for (uint32_t i = 0; i < WORDS; i++)
            if (memory.block.words[i] != word(*next, i))
                errx(1, "word %u of block %u is wrong", i, *next);
        bool last = memory.block.last;

        ++*next;
        post_receive(end, 0, piece(mr, &memory.block, sizeof(memory.block)));
        post(end, reply, piece(mr, &memory.reply, sizeof(memory.reply)));
        if (last)
            return true;
    }
    return false;
}

static void serve(const char *port)
{
    struct sockaddr_in any = {AF_INET, htons(strtoul(port, NULL, 10)), {INADDR_ANY}, {0}};
    struct end listener = {.events = rdma_create_event_channel()};
    uint32_t next = 0;

    check(listener.events, "rdma_create_event_channel");
    check(!rdma_create_id(listener.events, &listener.id, NULL, RDMA_PS_TCP), "rdma_create_id");
    check(!rdma_bind_addr(listener.id, (struct sockaddr *)&any), "rdma_bind_addr");
    check(!rdma_listen(listener.id, 1), "rdma_listen");
    puts("listening");
    for (bool done = false; !done;) {
        struct end end = {.server = true, .events = rdma_create_event_channel()};
        uint32_t resume_at = htobe32(next);

        check(end.events, "rdma_create_event_channel");
        end.id = expect(&listener, RDMA_CM_EVENT_CONNECT_REQUEST);
        check(!rdma_migrate_id(end.id, end.events), "rdma_migrate_id");
        make_queues(&end);
        struct ibv_mr *mr = register_for(&end);

        post_receive(&end, 0, piece(mr, &memory.block, sizeof(memory.block)));
        establish(&end, &resume_at, sizeof(resume_at));
        done = take_blocks(&end, mr, listener.events->fd, &next);
        if (done)
            hang_up(&end);
        abandon(&end, mr);
    }
    puts("each block came once, and every byte was right");
    check(!rdma_destroy_id(listener.id), "rdma_destroy_id");
    rdma_destroy_event_channel(listener.events);
}

/* The client */

/* Reads the first rail's events, waiting `ms` for one, and returns the rail that they call for. */
static int rail_to_use(struct ibv_context *first, int rail, int ms)
{
    struct pollfd pending = {.fd = first->async_fd, .events = POLLIN};
    struct ibv_async_event event;

    for (; poll(&pending, 1, ms) > 0; ms = 0) {
        check(!ibv_get_async_event(first, &event), "ibv_get_async_event");
        if (event.event_type == IBV_EVENT_PORT_ERR)
            rail = 1;
        if (event.event_type == IBV_EVENT_PORT_ACTIVE)
            rail = 0;
        ibv_ack_async_event(&event);
    }
    return rail;
}

/* Sends the block and waits for the reply. Returns false if it is time to change rails. */
static bool send_block(struct end *end, struct ibv_mr *mr, struct ibv_context *first, int rail)
{
    struct ibv_send_wr wr = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
    struct ibv_sge block = piece(mr, &memory.block, sizeof(memory.block));
    struct ibv_wc wc;

    post_receive(end, 0, piece(mr, &memory.reply, sizeof(memory.reply)));
    post(end, wr, block);
    for (int pending = 2, waited = 0; pending;) {
        int count = ibv_poll_cq(end->cq, 1, &wc);

        check(count >= 0, "ibv_poll_cq");
        /* A failure beyond our own port raises no event. It shows only as silence. */
        if (count ? wc.status == IBV_WC_RETRY_EXC_ERR : ++waited > SILENCE_MS)
            return false;
        if (count)
            check_status(&wc);
        else if (rail_to_use(first, rail, 1) != rail)
            return false;
        pending -= count;
    }
    return true;
}

static void transfer(char *const addresses[2], const char *port)
{
    struct ibv_context *first = NULL;
    bool done = false;

    for (int moves = 0; !done; moves++) {
        int rail = moves % 2;
        struct end end = open_end(false, addresses[rail], port, RDMA_PS_TCP);
        struct ibv_mr *mr = register_for(&end);
        uint32_t next;

        first = first ? first : end.id->verbs;
        establish(&end, NULL, 0);
        /* Whether the block that was under way arrived, only the server knows. */
        memcpy(&next, end.peer_data, sizeof(next));
        next = be32toh(next);
        for (unsigned sent = 1; !done; next++, sent++) {
            memory.block.number = htobe32(next);
            memory.block.last = moves && !rail && sent > BLOCKS_BETWEEN_LINES;
            for (uint32_t i = 0; i < WORDS; i++)
                memory.block.words[i] = word(next, i);
            if (!send_block(&end, mr, first, rail))
                break;
            if (sent == BLOCKS_BETWEEN_LINES)
                printf("%s carries the transfer\n", ibv_get_device_name(end.id->verbs->device));
            done = memory.block.last;
        }
        if (done)
            hang_up(&end);
        abandon(&end, mr);
    }
}

int main(int argc, char **argv)
{
    setlinebuf(stdout);
    if (argc == 3 && !strcmp(argv[1], "server"))
        serve(argv[2]);
    else if (argc == 5 && !strcmp(argv[1], "client"))
        transfer(argv + 2, argv[4]);
    else
        errx(2, "usage: %s server PORT | client FIRST-ADDRESS SECOND-ADDRESS PORT", argv[0]);
    return 0;
}
