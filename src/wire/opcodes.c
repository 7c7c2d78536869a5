/* The one table of transport opcodes, and the meanings of AETH syndromes. */
#include <verbena/wire/ib.h>

#include "wire/bytes.h"

enum {
    BEGINS = VERBENA_FIRST | VERBENA_PAYLOAD,
    GOES_ON = VERBENA_PAYLOAD,
    ENDS = VERBENA_LAST | VERBENA_PAYLOAD,
    WHOLE = VERBENA_FIRST | VERBENA_LAST | VERBENA_PAYLOAD,
    BARE = VERBENA_FIRST | VERBENA_LAST,
};

#define SIZE_OF(headers, header, size) (!!((headers) & (header)) * (size))
#define LENGTH(h)                                                                     \
    (VERBENA_BTH_SIZE + SIZE_OF(h, VERBENA_DETH, 8) + SIZE_OF(h, VERBENA_XRCETH, 4) + \
     SIZE_OF(h, VERBENA_FETH, 4) + SIZE_OF(h, VERBENA_RETH, 16) +                     \
     SIZE_OF(h, VERBENA_ATOMIC_ETH, 28) + SIZE_OF(h, VERBENA_AETH, 4) +               \
     SIZE_OF(h, VERBENA_ATOMIC_ACK_ETH, 8) + SIZE_OF(h, VERBENA_IMMDT, 4) +           \
     SIZE_OF(h, VERBENA_IETH, 4))

#define ROW(service, operation, kind, flags, headers)                                    \
    [VERBENA_##service | VERBENA_OP_##                                                   \
        operation] = {#service "_" #operation, VERBENA_BTH | (headers), LENGTH(headers), \
                      VERBENA_##service,       VERBENA_KIND_##kind,     flags}

/* How each service turns an operation into a row. */
#define RC_REQUEST(op, kind, flags, headers) ROW(RC, op, kind, VERBENA_REQUEST | (flags), headers)
#define UC_REQUEST(op, kind, flags, headers) ROW(UC, op, kind, VERBENA_REQUEST | (flags), headers)
#define RD_REQUEST(op, kind, flags, headers) \
    ROW(RD, op, kind, VERBENA_REQUEST | VERBENA_PAYLOAD | (flags), 0)
#define XRC_REQUEST(op, kind, flags, headers) \
    ROW(XRC, op, kind, VERBENA_REQUEST | (flags), VERBENA_XRCETH | (headers))
#define RC_RESPONSE(op, kind, flags, headers) ROW(RC, op, kind, VERBENA_RESPONSE | (flags), headers)
#define RD_RESPONSE(op, kind, flags, headers) \
    ROW(RD, op, kind, VERBENA_RESPONSE | VERBENA_PAYLOAD | (flags), 0)
#define XRC_RESPONSE(op, kind, flags, headers) \
    ROW(XRC, op, kind, VERBENA_RESPONSE | (flags), headers)

/* clang-format off */
#define SENDS_AND_WRITES(row)                                       \
    row(SEND_FIRST,     SEND,  BEGINS,  0),                         \
    row(SEND_MIDDLE,    SEND,  GOES_ON, 0),                         \
    row(SEND_LAST,      SEND,  ENDS,    0),                         \
    row(SEND_LAST_IMM,  SEND,  ENDS,    VERBENA_IMMDT),             \
    row(SEND_ONLY,      SEND,  WHOLE,   0),                         \
    row(SEND_ONLY_IMM,  SEND,  WHOLE,   VERBENA_IMMDT),             \
    row(WRITE_FIRST,    WRITE, BEGINS,  VERBENA_RETH),              \
    row(WRITE_MIDDLE,   WRITE, GOES_ON, 0),                         \
    row(WRITE_LAST,     WRITE, ENDS,    0),                         \
    row(WRITE_LAST_IMM, WRITE, ENDS,    VERBENA_IMMDT),             \
    row(WRITE_ONLY,     WRITE, WHOLE,   VERBENA_RETH),              \
    row(WRITE_ONLY_IMM, WRITE, WHOLE,   VERBENA_RETH | VERBENA_IMMDT)

#define RELIABLE_REQUESTS(row)                                         \
    row(READ_REQUEST, READ,         BARE,  VERBENA_RETH),              \
    row(COMPARE_SWAP, COMPARE_SWAP, BARE,  VERBENA_ATOMIC_ETH),        \
    row(FETCH_ADD,    FETCH_ADD,    BARE,  VERBENA_ATOMIC_ETH),        \
    row(FLUSH,        FLUSH,        BARE,  VERBENA_FETH | VERBENA_RETH), \
    row(ATOMIC_WRITE, ATOMIC_WRITE, WHOLE, VERBENA_RETH)

#define INVALIDATING_SENDS(row)                    \
    row(SEND_LAST_INV, SEND, ENDS,  VERBENA_IETH), \
    row(SEND_ONLY_INV, SEND, WHOLE, VERBENA_IETH)

#define RESPONSES(row)                                               \
    row(READ_RESPONSE_FIRST,  READ_RESPONSE, BEGINS,  VERBENA_AETH), \
    row(READ_RESPONSE_MIDDLE, READ_RESPONSE, GOES_ON, 0),            \
    row(READ_RESPONSE_LAST,   READ_RESPONSE, ENDS,    VERBENA_AETH), \
    row(READ_RESPONSE_ONLY,   READ_RESPONSE, WHOLE,   VERBENA_AETH), \
    row(ACK,                  ACK,           BARE,    VERBENA_AETH), \
    row(ATOMIC_ACK,           ATOMIC_ACK,    BARE,    VERBENA_AETH | VERBENA_ATOMIC_ACK_ETH)
/* clang-format on */

const struct verbena_opcode verbena_opcodes[256] = {
    SENDS_AND_WRITES(RC_REQUEST),
    RELIABLE_REQUESTS(RC_REQUEST),
    INVALIDATING_SENDS(RC_REQUEST),
    RESPONSES(RC_RESPONSE),

    SENDS_AND_WRITES(UC_REQUEST),

    SENDS_AND_WRITES(RD_REQUEST),
    RELIABLE_REQUESTS(RD_REQUEST),
    RD_REQUEST(RESYNC, RESYNC, BARE, 0),
    RESPONSES(RD_RESPONSE),

    ROW(UD, SEND_ONLY, SEND, VERBENA_REQUEST | WHOLE, VERBENA_DETH),
    ROW(UD, SEND_ONLY_IMM, SEND, VERBENA_REQUEST | WHOLE, VERBENA_DETH | VERBENA_IMMDT),

    [VERBENA_OPCODE_IB_CNP] = {"CNP", VERBENA_BTH, LENGTH(0), VERBENA_CN, VERBENA_KIND_CNP, WHOLE},
    [VERBENA_OPCODE_CNP] = {"CNP", VERBENA_BTH, LENGTH(0), VERBENA_CN, VERBENA_KIND_CNP, WHOLE},

    SENDS_AND_WRITES(XRC_REQUEST),
    RELIABLE_REQUESTS(XRC_REQUEST),
    INVALIDATING_SENDS(XRC_REQUEST),
    RESPONSES(XRC_RESPONSE),
};

const char *verbena_syndrome_name(uint8_t syndrome)
{
    static const char *const naks[] = {"NAK sequence error", "NAK invalid request",
                                       "NAK remote access error", "NAK remote operational error",
                                       "NAK invalid RD request"};

    switch (syndrome & VERBENA_AETH_TYPE_MASK) {
    case VERBENA_AETH_ACK:
        return "ACK";
    case VERBENA_AETH_RNR:
        return "RNR NAK";
    case VERBENA_AETH_NAK:
        return WIRE_NAME(naks, syndrome & VERBENA_AETH_VALUE_MASK, "NAK with a reserved code");
    default:
        return "reserved";
    }
}

/* Both codes follow the series 0, 1, 2, 3, 4, 6, 8, 12, 16 and so on. */
static uint32_t half_octaves(unsigned code)
{
    return code < 2 ? code : (2U + (code & 1)) << (code / 2 - 1);
}

uint32_t verbena_rnr_timer_us(uint8_t code)
{
    code &= VERBENA_AETH_VALUE_MASK;
    return 10 * half_octaves(code ? code : 32);
}

int32_t verbena_credits(uint8_t code)
{
    code &= VERBENA_AETH_VALUE_MASK;
    return code == VERBENA_AETH_NO_CREDITS ? -1 : (int32_t)half_octaves(code);
}
