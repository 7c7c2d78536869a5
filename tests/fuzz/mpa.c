/* uses: iwarp verbs wire */
/*
 * All that a peer can send on an iWARP connection: an MPA Request or Reply, and then FPDUs, into a
 * stream on a real QP that has requests outstanding. Keys are random and CRCs hard to guess, so
 * "KEY!" and "RO!!" stand for two regions' keys, and the CRC "GOOD" for the right one.
 */
#include <stdlib.h>
#include <string.h>

#include "device/iwarp/stream.h"
#include "device/verbs/verbs.h"

enum {
    REGION = 4096,
    OPEN = 1024, /* the peer may write from here on; the start is read-only */
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static struct iwarp_stream stream;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *writable, *readable;
static uint8_t *memory;

static void require(bool condition)
{
    if (!condition)
        abort();
}

static int create(struct verbs_qp *qp)
{
    qp->ibv.qp_num = 2;
    return 0;
}

static int modify(struct verbs_qp *qp, enum ibv_qp_state from, int mask)
{
    if (qp->state == IBV_QPS_ERR)
        iwarp_stream_detach(&stream);
    return 0;
}

static void nothing(struct verbs_qp *qp)
{
}

static void open_device(void)
{
    static struct verbs_transport transport;
    static struct engine engine;
    struct verbs_context *context;
    struct ibv_cq_ex *queue = NULL;

    transport = iwarp_transport;
    transport.create = create;
    transport.modify = modify;
    transport.destroy = transport.kick = nothing;
    engine_init(&engine, NULL);
    struct verbs_device *device = verbs_add_device(
        &(struct verbs_setup){.name = "fuzz0", .engine = &engine, .transport = &transport});
    memory = calloc(1, REGION);
    require(memory && !verbs_open_device(device, &context) &&
            !verbs_alloc_pd(&context->context, &pd) &&
            !verbs_create_cq(&context->context, &(struct ibv_cq_init_attr_ex){.cqe = 64}, &queue) &&
            !verbs_reg_mr(pd, memory, OPEN, 0, IBV_ACCESS_REMOTE_READ, &readable) &&
            !verbs_reg_mr(pd, memory + OPEN, REGION - OPEN, 0,
                          IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                              IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
                          &writable));
    cq = ibv_cq_ex_to_cq(queue);
}

/* Returns the number of requests and receives. */
static int post_work(struct ibv_qp *qp)
{
    static const enum ibv_wr_opcode opcodes[] = {
        IBV_WR_RDMA_READ,           IBV_WR_SEND,      IBV_WR_ATOMIC_FETCH_AND_ADD,
        IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ,
    };
    struct ibv_sge sges[] = {{0, 3, writable->lkey}, {REGION - OPEN - 5, 5, writable->lkey}};

    for (size_t i = 0; i < UTIL_COUNT(opcodes); i++) {
        struct ibv_send_wr send = {.sg_list = sges, .num_sge = 2, .opcode = opcodes[i]};

        require(!verbs_post_send(qp, &send, NULL));
        require(!verbs_post_recv(qp, &(struct ibv_recv_wr){.sg_list = sges, .num_sge = 2}, NULL));
    }
    return 2 * UTIL_COUNT(opcodes);
}

/* Whatever came in, what goes out is well formed. */
static void check_output(void (*frame)(struct iwarp_stream *, struct iwarp_batch *))
{
    static uint8_t stage[1 + IWARP_MAX_FRAMED], unmarked[IWARP_MAX_FRAMED],
        scratch[VERBENA_FPDU_MAX];
    struct iwarp_batch batch = {.stage = stage, .unmarked = unmarked, .limit = 1};
    uint32_t position = stream.out.position;
    struct verbena_fpdu fpdu;
    struct verbena_ddp segment;

    frame(&stream, &batch);
    iwarp_stream_sent(&stream, stream.out.next);
    if (!batch.length)
        return;
    require(!(stream.terms.markers
                  ? verbena_fpdu_parse_marked(&fpdu, stage, batch.length, stream.terms.crc,
                                              position, scratch)
                  : verbena_fpdu_parse(&fpdu, stage, batch.length, stream.terms.crc)));
    require(fpdu.size == batch.length && fpdu.check != VERBENA_CHECK_BAD);
    require(!verbena_ddp_parse(&segment, fpdu.ulpdu, fpdu.ulpdu_length, fpdu.ulpdu_length));
    require(!verbena_ddp_check(&segment));
}

static void substitute(uint8_t *bytes, size_t count, const char *name, uint32_t key)
{
    key = htobe32(key);
    for (size_t i = 0; i + sizeof(key) <= count; i++)
        if (memcmp(bytes + i, name, sizeof(key)) == 0)
            memcpy(bytes + i, &key, sizeof(key));
}

/* Returns the size of the FPDU, or 0. Its copy is exact, so that an overrun shows. */
static size_t deliver(const uint8_t *data, size_t size)
{
    struct verbena_fpdu fpdu;

    if (verbena_fpdu_parse(&fpdu, data, size, false))
        return iwarp_stream_deliver(&stream, data, size);

    uint8_t *copy = memcpy(malloc(fpdu.size), data, fpdu.size), *trailer = copy + fpdu.size - 4;

    substitute(copy, fpdu.size, "KEY!", writable->rkey);
    substitute(copy, fpdu.size, "RO!!", readable->rkey);
    if (memcmp(trailer, "GOOD", 4) == 0)
        memcpy(trailer, &(uint32_t){htole32(verbena_crc32c(0, copy, fpdu.size - 4))}, 4);

    size_t used = iwarp_stream_deliver(&stream, copy, fpdu.size);

    if (stream.in.needs_receive)
        iwarp_stream_give_up(&stream, copy);
    free(copy);
    return used;
}

static void converse(const uint8_t *data, size_t size)
{
    for (size_t used = 1; used && stream.state == IWARP_RUNNING; data += used, size -= used) {
        for (int i = 0; i < 2; i++)
            check_output(iwarp_stream_frame);
        used = stream.state == IWARP_RUNNING ? deliver(data, size) : 0;
    }
    for (int i = 0; i < 8; i++)
        check_output(iwarp_stream_frame);
    if (stream.state == IWARP_REFUSING)
        check_output(iwarp_stream_frame_terminate);
}

static bool negotiate(const struct verbena_mpa *frame, struct iwarp_terms *terms)
{
    const struct iwarp_settings settings = {.revision = 2, .rtr = true};
    const struct iwarp_offer offer = {.ird = 3, .ord = 2};
    uint8_t bytes[VERBENA_MPA_FRAME_MAX];
    struct verbena_mpa ours = frame->reply ? iwarp_make_request(&settings, &offer)
                                           : iwarp_make_reply(&settings, frame, &offer, terms);

    require(!verbena_mpa_parse(&ours, bytes, verbena_mpa_build(bytes, &ours)));
    require(iwarp_offer_of(frame).ird <= VERBS_MAX_RD_ATOMIC);
    return !frame->reply || !iwarp_read_reply(&ours, frame, terms);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const uint8_t untouched[OPEN];
    struct verbena_mpa frame;
    struct iwarp_terms terms;
    struct ibv_wc completions[64];
    struct ibv_qp *qp;

    if (verbena_mpa_parse(&frame, data, size) || !negotiate(&frame, &terms))
        return 0;
    if (!pd)
        open_device();

    struct ibv_qp_init_attr_ex attr = {.send_cq = cq,
                                       .recv_cq = cq,
                                       .cap = {8, 8, 2, 2, 0},
                                       .qp_type = IBV_QPT_RC,
                                       .sq_sig_all = 1,
                                       .comp_mask = IBV_QP_INIT_ATTR_PD,
                                       .pd = pd};

    require(!verbs_create_qp(pd->context, &attr, &qp));
    engine_enter(verbs_devices->engine);
    verbs_qp_connected(verbs_qp(qp), &(struct verbena_route){0}, terms.ord, terms.ird);
    require(
        !iwarp_stream_start(&stream, verbs_qp(qp), &terms, iwarp_payload_for(0, terms.markers)));
    engine_leave(verbs_devices->engine);

    int posted = post_work(qp);

    engine_enter(verbs_devices->engine);
    converse(data + frame.size, size - frame.size);
    verbs_qp_fail(verbs_qp(qp), VERBS_NO_EVENT);
    engine_leave(verbs_devices->engine);
    require(verbs_poll_cq(cq, UTIL_COUNT(completions), completions) == posted);
    require(memcmp(memory, untouched, OPEN) == 0);
    require(!verbs_destroy_qp(qp));
    return 0;
}
