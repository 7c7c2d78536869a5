/* The InfiniBand transport headers, which RoCE uses too: the BTH and all that may follow it. */
#pragma once

#include <verbena/wire/base.h>

VERBENA_BEGIN_DECLS

#define VERBENA_ROCE_PORT 4791
#define VERBENA_BTH_SIZE 12
#define VERBENA_ICRC_SIZE 4
#define VERBENA_IB_HEADERS_MAX 44 /* BTH, XRCETH and AtomicETH */
#define VERBENA_CNP_PAYLOAD_SIZE 16
#define VERBENA_PSN_MASK 0xffffffU
#define VERBENA_QP_MULTICAST 0xffffffU
#define VERBENA_PKEY_DEFAULT 0xffffU

/* An opcode is a service ORed with an operation: VERBENA_RC | VERBENA_OP_SEND_ONLY. */
enum verbena_service {
    VERBENA_RC = 0x00,
    VERBENA_UC = 0x20,
    VERBENA_RD = 0x40, /* Mellanox DC reuses this range with other headers: only the BTH is read */
    VERBENA_UD = 0x60,
    VERBENA_CN = 0x80, /* congestion notification */
    VERBENA_XRC = 0xa0,
    VERBENA_SERVICE_MASK = 0xe0,
};

enum verbena_operation {
    VERBENA_OP_SEND_FIRST = 0x00,
    VERBENA_OP_SEND_MIDDLE = 0x01,
    VERBENA_OP_SEND_LAST = 0x02,
    VERBENA_OP_SEND_LAST_IMM = 0x03,
    VERBENA_OP_SEND_ONLY = 0x04,
    VERBENA_OP_SEND_ONLY_IMM = 0x05,
    VERBENA_OP_WRITE_FIRST = 0x06,
    VERBENA_OP_WRITE_MIDDLE = 0x07,
    VERBENA_OP_WRITE_LAST = 0x08,
    VERBENA_OP_WRITE_LAST_IMM = 0x09,
    VERBENA_OP_WRITE_ONLY = 0x0a,
    VERBENA_OP_WRITE_ONLY_IMM = 0x0b,
    VERBENA_OP_READ_REQUEST = 0x0c,
    VERBENA_OP_READ_RESPONSE_FIRST = 0x0d,
    VERBENA_OP_READ_RESPONSE_MIDDLE = 0x0e,
    VERBENA_OP_READ_RESPONSE_LAST = 0x0f,
    VERBENA_OP_READ_RESPONSE_ONLY = 0x10,
    VERBENA_OP_ACK = 0x11,
    VERBENA_OP_ATOMIC_ACK = 0x12,
    VERBENA_OP_COMPARE_SWAP = 0x13,
    VERBENA_OP_FETCH_ADD = 0x14,
    VERBENA_OP_RESYNC = 0x15,
    VERBENA_OP_SEND_LAST_INV = 0x16,
    VERBENA_OP_SEND_ONLY_INV = 0x17,
    VERBENA_OP_FLUSH = 0x1c,
    VERBENA_OP_ATOMIC_WRITE = 0x1d, /* a RETH, and the eight bytes as payload */
    VERBENA_OP_MASK = 0x1f,
};

#define VERBENA_OPCODE_CNP 0x81    /* RoCEv2 */
#define VERBENA_OPCODE_IB_CNP 0x80 /* native InfiniBand */

enum verbena_kind {
    VERBENA_KIND_NONE, /* a reserved opcode */
    VERBENA_KIND_SEND,
    VERBENA_KIND_WRITE,
    VERBENA_KIND_READ,
    VERBENA_KIND_COMPARE_SWAP,
    VERBENA_KIND_FETCH_ADD,
    VERBENA_KIND_FLUSH,
    VERBENA_KIND_ATOMIC_WRITE,
    VERBENA_KIND_RESYNC,
    VERBENA_KIND_READ_RESPONSE,
    VERBENA_KIND_ACK,
    VERBENA_KIND_ATOMIC_ACK,
    VERBENA_KIND_CNP,
};

/* Headers, in the order in which they stand in a packet. */
enum verbena_header {
    VERBENA_BTH = 1 << 0,
    VERBENA_DETH = 1 << 1,
    VERBENA_XRCETH = 1 << 2,
    VERBENA_FETH = 1 << 3,
    VERBENA_RETH = 1 << 4,
    VERBENA_ATOMIC_ETH = 1 << 5,
    VERBENA_AETH = 1 << 6,
    VERBENA_ATOMIC_ACK_ETH = 1 << 7,
    VERBENA_IMMDT = 1 << 8,
    VERBENA_IETH = 1 << 9,
};

enum verbena_opcode_flag {
    VERBENA_FIRST = 1 << 0, /* starts a message; an Only packet is both first and last */
    VERBENA_LAST = 1 << 1,
    VERBENA_REQUEST = 1 << 2,
    VERBENA_RESPONSE = 1 << 3,
    VERBENA_PAYLOAD = 1 << 4, /* may carry a payload */
};

struct verbena_opcode {
    const char *name;      /* "RC_SEND_ONLY"; NULL for a reserved opcode */
    uint16_t headers;      /* enum verbena_header */
    uint8_t header_length; /* of the BTH and the extended headers */
    uint8_t service;       /* enum verbena_service */
    uint8_t kind;          /* enum verbena_kind */
    uint8_t flags;         /* enum verbena_opcode_flag */
};

/* Indexed by the BTH's first byte. A reserved opcode's entry is all zero. */
extern const struct verbena_opcode verbena_opcodes[256];

/* An AETH syndrome is a type ORed with a credit code, an RNR timer code or a NAK code. */
enum verbena_syndrome {
    VERBENA_AETH_ACK = 0x00,
    VERBENA_AETH_RNR = 0x20,
    VERBENA_AETH_NAK = 0x60,
    VERBENA_AETH_TYPE_MASK = 0x60,
    VERBENA_AETH_VALUE_MASK = 0x1f,
    VERBENA_AETH_NO_CREDITS = 0x1f, /* an ACK from a responder that does not count credits */

    /* Whole syndromes. */
    VERBENA_NAK_SEQUENCE = 0x60,
    VERBENA_NAK_INVALID_REQUEST = 0x61,
    VERBENA_NAK_REMOTE_ACCESS = 0x62,
    VERBENA_NAK_REMOTE_OPERATION = 0x63,
    VERBENA_NAK_INVALID_RD_REQUEST = 0x64,
};

/* One packet from its BTH on. The fields of headers that it lacks are zero. */
struct verbena_ib {
    uint8_t opcode;
    uint8_t pad;     /* bytes after the payload, 0 to 3 */
    uint8_t version; /* TVer, 0 */
    bool solicited;
    bool migrated;
    bool ack_request;
    bool fecn;
    bool becn;
    uint16_t pkey;
    uint16_t headers; /* the headers that were read: enum verbena_header */
    uint32_t dest_qp;
    uint32_t psn;

    uint32_t qkey;      /* DETH */
    uint32_t source_qp; /* DETH */
    uint32_t xrc_srq;   /* XRCETH */

    uint64_t address;    /* RETH and AtomicETH */
    uint32_t rkey;       /* RETH and AtomicETH */
    uint32_t dma_length; /* RETH */
    uint64_t swap_add;   /* AtomicETH */
    uint64_t compare;    /* AtomicETH */
    uint64_t original;   /* AtomicAckETH */

    uint32_t msn;              /* AETH */
    uint8_t syndrome;          /* AETH */
    uint8_t flush_selectivity; /* FETH: 0 the range, 1 the whole region */
    uint8_t flush_placement;   /* FETH: bit 0 global visibility, bit 1 persistence */
    uint32_t immediate;        /* ImmDt, in host order: verbs' imm_data is htonl() of it */
    uint32_t invalidate_rkey;  /* IETH */

    const uint8_t *payload;
    uint32_t payload_length;   /* on the wire, without the pad and the ICRC */
    uint32_t payload_captured; /* how much of that `payload` holds */
    uint32_t icrc;             /* as the packet has it, in the form of verbena_icrc_extend */
};

/*
 * Parses the `length` bytes from the BTH to the end of the ICRC: a RoCEv2 datagram's payload. Does
 * not check the ICRC. Returns VERBENA_MALFORMED if the headers, pad and ICRC do not fit, or
 * VERBENA_UNKNOWN for a reserved opcode, whose payload is then all that follows the BTH.
 */
int verbena_ib_parse(struct verbena_ib *packet, const void *bytes, size_t length);

/*
 * The same when only the first `captured` bytes are at hand. Returns VERBENA_CUT if any are
 * missing; `headers` and `payload_captured` then say where the packet ends.
 */
int verbena_ib_parse_cut(struct verbena_ib *packet, const void *bytes, size_t captured,
                         size_t length);

/*
 * Writes the BTH and the headers that the opcode calls for: at most VERBENA_IB_HEADERS_MAX bytes.
 * The pad count follows from `payload_length`; `pad`, `headers`, `payload` and `icrc` are not read.
 */
size_t verbena_ib_build(void *out, const struct verbena_ib *packet);

/* The number of zero bytes that follow a payload. */
static inline uint32_t verbena_ib_pad(size_t payload_length)
{
    return (uint32_t)(0 - payload_length) & 3;
}

/* How far PSN `a` is ahead of `b`: negative if it is behind. */
static inline int32_t verbena_psn_distance(uint32_t a, uint32_t b)
{
    return (int32_t)((a - b) << 8) >> 8;
}

/* "ACK", "RNR NAK", "NAK sequence error" and so on. */
const char *verbena_syndrome_name(uint8_t syndrome);

/* The wait that an RNR timer code (the low five bits) stands for, in microseconds. */
uint32_t verbena_rnr_timer_us(uint8_t code);

/* The receives that a credit code (the low five bits) stands for; -1 for VERBENA_AETH_NO_CREDITS.
 */
int32_t verbena_credits(uint8_t code);

VERBENA_END_DECLS
