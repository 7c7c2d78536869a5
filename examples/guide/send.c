/* The client sends 10,000 bytes, and the server answers with their sum. */
#include "work.h"

enum {
    QUESTION = 1,
    ANSWER = 2
};

static struct {
    uint8_t question[10000];
    char answer[32];
} memory;

static void serve(struct end *end, struct ibv_mr *mr)
{
    unsigned sum = 0;

    post_receive(end, QUESTION, piece(mr, memory.question, sizeof(memory.question)));
    establish(end, NULL, 0);

    struct ibv_wc wc = next_success(end);
    printf("received %u bytes\n", wc.byte_len);
    for (uint32_t i = 0; i < wc.byte_len; i++)
        sum += memory.question[i];

    int length = snprintf(memory.answer, sizeof(memory.answer), "the sum is %u", sum);
    struct ibv_send_wr wr = {.wr_id = ANSWER, .opcode = IBV_WR_SEND};
    post(end, wr, piece(mr, memory.answer, length));
}

static void ask(struct end *end, struct ibv_mr *mr)
{
    for (size_t i = 0; i < sizeof(memory.question); i++)
        memory.question[i] = i % 100;
    post_receive(end, ANSWER, piece(mr, memory.answer, sizeof(memory.answer)));
    establish(end, NULL, 0);

    struct ibv_send_wr wr = {.wr_id = QUESTION, .opcode = IBV_WR_SEND};
    wr.send_flags = IBV_SEND_SIGNALED;
    post(end, wr, piece(mr, memory.question, sizeof(memory.question)));

    /* The two queues complete in either order. */
    for (int pending = 2; pending > 0; pending--) {
        struct ibv_wc wc = next_success(end);

        if (wc.wr_id == ANSWER)
            printf("%.*s\n", (int)wc.byte_len, memory.answer);
    }
}

int main(int argc, char **argv)
{
    struct end end = start(argc, argv, RDMA_PS_TCP);
    struct ibv_mr *mr = register_memory(&end, &memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE);

    (end.server ? serve : ask)(&end, mr);
    hang_up(&end);
    check_verb(ibv_dereg_mr(mr), "ibv_dereg_mr");
    close_end(&end);
    return 0;
}
