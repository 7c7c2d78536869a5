/* The formats of capture files: pcap and pcapng. */
#pragma once

#include <pcap/dlt.h>
#include <verbena/wire/frame.h>

#include "inspect/source/input.h"

#define INSPECT_PCAP_NANOSECONDS 0xa1b23c4d
#define INSPECT_PCAPNG_BYTE_ORDER 0x1a2b3c4d

enum inspect_pcapng_block {
    INSPECT_BLOCK_INTERFACE = 1,
    INSPECT_BLOCK_OLD_PACKET = 2,
    INSPECT_BLOCK_SIMPLE_PACKET = 3,
    INSPECT_BLOCK_PACKET = 6,
    INSPECT_BLOCK_SECTION = 0x0a0d0d0a,
};

enum inspect_pcapng_option {
    INSPECT_OPTION_END = 0,
    INSPECT_OPTION_PACKET_FLAGS = 2,
    INSPECT_OPTION_INTERFACE_NAME = 2,
    INSPECT_OPTION_TIME_UNIT = 9,
    INSPECT_OPTION_TIME_OFFSET = 14,
};

struct inspect_reader {
    struct inspect_input *input;
    const char *damage; /* what is wrong with the file, if more than that it ends */
    bool swapped;
    int link;        /* of the first interface */
    bool known_link; /* some interface has a link type that can be read */

    /* pcap */
    uint32_t record_header_size;
    uint32_t unit; /* nanoseconds */

    /* pcapng */
    struct inspect_interface {
        char *name;
        uint64_t ticks;  /* in a second */
        uint64_t offset; /* seconds */
        uint32_t snap;
        int link;
    } * interfaces;
    uint32_t interface_count;
    uint32_t section_start; /* the section's first interface */
};

/* Both return false at the end, or with `damage`. Bytes that are left then show a cut. */
struct inspect_format {
    bool (*start)(struct inspect_reader *reader);
    bool (*read)(struct inspect_reader *reader, struct inspect_record *record);
};

extern const struct inspect_format inspect_pcap_format, inspect_pcapng_format;

/* By a file's first four bytes; NULL for another. */
const struct inspect_format *inspect_format_of(const uint8_t *magic);
bool inspect_is_pcap(const uint8_t *magic);

/* Says what a file of no such format is, by its name and first bytes, and how to convert it. */
bool inspect_refuse_format(const char *name, const uint8_t *bytes, size_t count,
                           struct inspect_problem *problem);

/* Files and libpcap number the link types alike, but for this one. */
static inline int inspect_link_from_file(int link)
{
    return link == VERBENA_LINK_RAW ? DLT_RAW : link;
}

static inline int inspect_link_for_file(int link)
{
    return link == DLT_RAW ? VERBENA_LINK_RAW : link;
}

static inline uint16_t inspect_reader_get16(const struct inspect_reader *reader, const uint8_t *at)
{
    uint16_t value;

    memcpy(&value, at, sizeof(value));
    return reader->swapped ? __builtin_bswap16(value) : value;
}

static inline uint32_t inspect_reader_get32(const struct inspect_reader *reader, const uint8_t *at)
{
    uint32_t value;

    memcpy(&value, at, sizeof(value));
    return reader->swapped ? __builtin_bswap32(value) : value;
}

static inline bool inspect_reader_fail(struct inspect_reader *reader, const char *damage)
{
    reader->damage = damage;
    return false;
}
