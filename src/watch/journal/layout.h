/*
 * A journal as it lies in its memfd, and how it is handed over. Writer and reader come from one
 * release; any change here or in records.h needs a new version.
 */
#pragma once

#include <inttypes.h>

#include "watch/journal/records.h"

#define JOURNAL_MAGIC 0x56424e4aU
#define JOURNAL_VERSION 1

/*
 * Tells a process where its collector is, as hexadecimal numbers joined by colons: the number in
 * the socket's abstract name, a secret, the wishes, and the descriptor and inode of the socket's
 * unlinked file, which serves in other network namespaces.
 */
#define JOURNAL_VARIABLE "VERBENA_COLLECTOR"
#define JOURNAL_SOCKET_NAME "verbena-collector-%016" PRIx64

enum journal_address_part {
    JOURNAL_NAME,
    JOURNAL_SECRET,
    JOURNAL_WISHES,
    JOURNAL_DESCRIPTOR,
    JOURNAL_INODE,
    JOURNAL_ADDRESS_PARTS,
};

/* A process's one message, which carries the memfd. It is the same in every release. */
struct journal_hello {
    uint64_t secret;
    uint32_t version;
    int32_t error; /* an errno that says why there is no memfd, or 0 */
    uint32_t pid;
    char command[16];
    char host[68];
};

enum {
    JOURNAL_MAX_QPS = 65536, /* at one time */
    JOURNAL_LANE_SIZE = 4 << 20,
    JOURNAL_FINDINGS_SIZE = 8 << 20,
    JOURNAL_BLOCKS = 16384,
    JOURNAL_BLOCK_REQUESTS = 63,
    JOURNAL_PAGE = 65536, /* the largest on any host */
};

/* The `size` that sends a reader on to the start of the lane. */
#define JOURNAL_WRAP UINT32_MAX

/* Consecutive requests of one queue, for the timeline. */
struct journal_block {
    _Alignas(64) uint64_t qp_id;
    uint32_t receive, count;
    struct journal_request requests[JOURNAL_BLOCK_REQUESTS];
};

/* Positions only rise, and are taken modulo the size of what they index. */
struct journal_header {
    uint32_t magic, version;
    uint64_t written[JOURNAL_LANES];
    uint64_t closed_written;
    uint32_t slots_used, blocks_used; /* those from here on were never touched */
    _Alignas(64) uint64_t totals[JOURNAL_TOTALS];

    /* The reader writes these. */
    _Alignas(64) uint64_t read[JOURNAL_LANES];
    uint64_t closed_read;
    uint32_t blocks_withheld; /* beyond the rest, a queue gets only its first block */
};

/* The file is sparse: only what is used takes memory. */
struct journal_layout {
    struct journal_header header;
    char padding[JOURNAL_PAGE - sizeof(struct journal_header)];
    uint32_t closed[JOURNAL_MAX_QPS]; /* slots of destroyed QPs, free again once they are read */
    uint64_t lanes[JOURNAL_LANES][JOURNAL_LANE_SIZE / sizeof(uint64_t)];
    uint64_t findings[JOURNAL_FINDINGS_SIZE / sizeof(uint64_t)]; /* see watch/findings */
    struct journal_block blocks[JOURNAL_BLOCKS];
    struct journal_statistics slots[JOURNAL_MAX_QPS];
};

_Static_assert(offsetof(struct journal_layout, blocks) % JOURNAL_PAGE == 0 &&
                   offsetof(struct journal_layout, slots) % JOURNAL_PAGE == 0,
               "these parts are made accessible by the page");

static inline size_t journal_record_room(size_t size)
{
    return sizeof(struct journal_record) + util_align(size, sizeof(uint64_t));
}
