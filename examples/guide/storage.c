/* A tiny iSER initiator (RFC 7145): logs in, reads the first block of LUN 0, and logs out. */
#include "work.h"

enum {
    BLOCK = 512,
    SEGMENT = 8192
};
enum {
    ISER_CONTROL = 0x10,
    ISER_READ_STAG_VALID = 0x04
};
enum {
    SCSI_COMMAND = 0x01,
    LOGIN = 0x43,
    LOGOUT = 0x46,
    SCSI_RESPONSE = 0x21,
    FINAL = 0x80
};
enum {
    CHECK_CONDITION = 2
};

/* Every Send holds the iSER header, iSCSI's basic header (RFC 7143) and perhaps some data. */
struct pdu {
    uint8_t iser[28], bhs[48];
    char data[SEGMENT];
};

static struct {
    struct pdu out, in;
} memory;
static char block[BLOCK];

struct session {
    struct end end;
    struct ibv_mr *mr;
    uint32_t task, command_sn, status_sn;
};

static void put(uint8_t *field, size_t size, uint64_t value)
{
    for (; size > 0; value >>= 8)
        field[--size] = value;
}

static uint32_t get32(const uint8_t *field)
{
    return (uint32_t)field[0] << 24 | field[1] << 16 | field[2] << 8 | field[3];
}

static struct pdu *begin(struct session *session, uint8_t opcode, uint8_t flags)
{
    struct pdu *pdu = memset(&memory.out, 0, sizeof(*pdu));

    pdu->iser[0] = ISER_CONTROL;
    pdu->bhs[0] = opcode;
    pdu->bhs[1] = flags;
    put(pdu->bhs + 16, 4, ++session->task);
    put(pdu->bhs + 24, 4, session->command_sn);
    put(pdu->bhs + 28, 4, session->status_sn);
    return pdu;
}

/* Sends the PDU that was begun, and returns the basic header of the answer. */
static const uint8_t *exchange(struct session *session, size_t data_length)
{
    struct ibv_send_wr wr = {.wr_id = 2, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
    size_t length = offsetof(struct pdu, data) + data_length;

    put(memory.out.bhs + 5, 3, data_length);
    post_receive(&session->end, 1, piece(session->mr, &memory.in, sizeof(memory.in)));
    post(&session->end, wr, piece(session->mr, &memory.out, length));
    /* After an answer the Send has arrived, even if a target that hangs up has it flushed. */
    if (next_success(&session->end).opcode == IBV_WC_RECV)
        next_completion(&session->end);
    else
        next_success(&session->end);
    session->status_sn = get32(memory.in.bhs + 24) + 1;
    session->command_sn = get32(memory.in.bhs + 28);
    return memory.in.bhs;
}

/* The first line asks for iSER. The rest leaves the target nothing to offer in a second round. */
static const char keys[] =
    "RDMAExtensions=Yes\nInitiatorRecvDataSegmentLength=8192\nTargetRecvDataSegmentLength=8192\n"
    "InitiatorName=iqn.2026-01.example:guide\nSessionType=Normal\nMaxConnections=1\n"
    "HeaderDigest=None\nDataDigest=None\nErrorRecoveryLevel=0\nIFMarker=No\nOFMarker=No\n"
    "InitialR2T=Yes\nImmediateData=No\nMaxOutstandingR2T=1\nMaxBurstLength=65536\n"
    "FirstBurstLength=8192\nDataPDUInOrder=Yes\nDataSequenceInOrder=Yes\n"
    "DefaultTime2Wait=2\nDefaultTime2Retain=0\n";

static void log_in(struct session *session, const char *target)
{
    const uint8_t to_full_feature_phase = 0x87; /* straight from the operational stage */
    struct pdu *pdu = begin(session, LOGIN, to_full_feature_phase);
    int length = snprintf(pdu->data, sizeof(pdu->data), "TargetName=%.223s\n%s", target, keys);

    for (int i = 0; i < length; i++)
        if (pdu->data[i] == '\n')
            pdu->data[i] = '\0';
    pdu->bhs[8] = 0x80; /* the session's id, of the "random" type */

    const uint8_t *answer = exchange(session, length);
    if (answer[36])
        errx(1, "the login failed with status 0x%02x%02x", answer[36], answer[37]);
    if (answer[1] != to_full_feature_phase)
        errx(1, "the target wants to go on negotiating, which this program cannot");
}

/* Returns the SCSI status. By then the target has written the data into `buffer`. */
static int read_block(struct session *session, struct ibv_mr *buffer)
{
    const uint8_t read_10[] = {0x28, 0, 0, 0, 0, 0, 0, 0, 1, 0}; /* one block, from block 0 */
    struct pdu *pdu = begin(session, SCSI_COMMAND, FINAL | 0x41 /* a read; a simple task */);

    pdu->iser[0] |= ISER_READ_STAG_VALID;
    put(pdu->iser + 16, 4, buffer->rkey);
    put(pdu->iser + 20, 8, (uintptr_t)buffer->addr);
    put(pdu->bhs + 20, 4, BLOCK);
    memcpy(pdu->bhs + 32, read_10, sizeof(read_10));

    const uint8_t *answer = exchange(session, 0);
    if (answer[0] != SCSI_RESPONSE || answer[2])
        errx(1, "the target answered with opcode 0x%02x, response %d", answer[0], answer[2]);
    return answer[3];
}

int main(int argc, char **argv)
{
    /* We use neither zero-based addresses nor Send with Invalidate. */
    const uint8_t private_data[4] = {0xc0};

    if (argc != 4)
        errx(2, "usage: %s TARGET-ADDRESS PORT TARGET-NAME", argv[0]);
    struct session session = {.end = open_end(false, argv[1], argv[2], RDMA_PS_TCP)};
    struct end *end = &session.end;
    unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    struct ibv_mr *buffer = register_memory(end, block, sizeof(block), access);

    session.mr = register_memory(end, &memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE);
    establish(end, private_data, sizeof(private_data));
    log_in(&session, argv[3]);

    /* A session's first command may only be told that the disk was reset. */
    int status = read_block(&session, buffer);
    if (status == CHECK_CONDITION)
        status = read_block(&session, buffer);
    if (status)
        errx(1, "the read ended with SCSI status %d", status);
    fputs("block 0 begins \"", stdout);
    for (int i = 0; i < 40 && block[i] >= ' ' && block[i] <= '~'; i++)
        putchar(block[i]);
    puts("\"");

    begin(&session, LOGOUT, FINAL);
    exchange(&session, 0);
    hang_up(end);
    check_verb(ibv_dereg_mr(buffer), "ibv_dereg_mr");
    check_verb(ibv_dereg_mr(session.mr), "ibv_dereg_mr");
    close_end(end);
    return 0;
}
