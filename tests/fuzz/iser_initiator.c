/* uses: iser */
/* Answers for an initiator that has commands in flight. Every command must end exactly once. */
#undef NDEBUG
#include <assert.h>

#include "fuzz/iser_fuzz.h"
#include "storage/iser/initiator/session.h"

#define COMMANDS 4

static void received(void *session, const struct iser_pdu *pdu)
{
    iser_commands_receive(session, pdu);
}

static void done(struct verbena_iser_command *command, int result, void *count)
{
    ++*(int *)count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct iser_link_handler handler = {received, iser_command_work_done};
    uint8_t *buffers[COMMANDS];
    int ended = 0;

    if (!size)
        return 0;
    struct verbena_iser_session *session = verbena_iser_session_new();
    struct iser_link *link = session->link = fake_link(data[0] & 1);
    link->handler = &handler;
    link->owner = session;
    iser_login_init(&session->login, link->rdma);
    session->login.keys.value[ISER_KEY_PEER_SEGMENT] = 512;
    session->state = ISER_ONLINE;
    session->max_cmd_sn = COMMANDS - 2;
    for (int i = 0; i < COMMANDS; i++) {
        struct verbena_iser_command *command = verbena_iser_command_new(session);
        size_t length = (size_t)24 << 3 * i;

        buffers[i] = calloc(1, length);
        verbena_iser_command_set(command, 0, (uint8_t[6]){0}, 6,
                                 i < 2 ? VERBENA_ISER_FROM_TARGET : VERBENA_ISER_TO_TARGET,
                                 buffers[i], length);
        verbena_iser_submit(command, done, &ended);
    }
    for (size_t at = 1, taken; session->link && (taken = fake_feed(link, data + at, size - at));
         at += taken) {
        if (data[0] & 2)
            fake_finish(link);
        verbena_iser_process(session, 0);
    }
    iser_session_close(session, ECONNRESET, "the input has ended");
    verbena_iser_process(session, 0);
    assert(ended == COMMANDS);
    verbena_iser_session_free(session);
    for (int i = 0; i < COMMANDS; i++)
        free(buffers[i]);
    return 0;
}
