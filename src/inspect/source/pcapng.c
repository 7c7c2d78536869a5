/* Follows a pcapng file's blocks just far enough to know each packet's own link type. */
#include "inspect/source/input.h"

enum {
    BLOCK_INTERFACE = 1,
    BLOCK_OLD_PACKET = 2,
    BLOCK_SIMPLE_PACKET = 3,
    BLOCK_PACKET = 6,
    BLOCK_SECTION = 0x0a0d0d0a,
    BYTE_ORDER_MAGIC = 0x1a2b3c4d,
};

static uint32_t get32(const struct inspect_pcapng *pcapng, const uint8_t *at)
{
    uint32_t value;

    memcpy(&value, at, sizeof(value));
    return pcapng->swapped ? __builtin_bswap32(value) : value;
}

static uint16_t get16(const struct inspect_pcapng *pcapng, const uint8_t *at)
{
    uint16_t value;

    memcpy(&value, at, sizeof(value));
    return pcapng->swapped ? __builtin_bswap16(value) : value;
}

static void see_interface(struct inspect_pcapng *pcapng, uint8_t *block)
{
    uint16_t link = get16(pcapng, block + 8);

    if (pcapng->interfaces < INSPECT_PCAPNG_INTERFACES)
        pcapng->links[pcapng->interfaces++] = link;
    if (!pcapng->has_link)
        pcapng->first_link = link;
    pcapng->has_link = true;

    /* libpcap sees only Ethernet without a snap length. */
    uint16_t ethernet = pcapng->swapped ? 0x0100 : 0x0001;

    memcpy(block + 8, &ethernet, sizeof(ethernet));
    memset(block + 12, 0, 4);
}

static void see_packet(struct inspect_pcapng *pcapng, uint32_t interface)
{
    pcapng->queued_interfaces[pcapng->queued % INSPECT_PCAPNG_QUEUE] = (uint16_t)interface;
    pcapng->queue[pcapng->queued++ % INSPECT_PCAPNG_QUEUE] =
        interface < pcapng->interfaces ? pcapng->links[interface] : pcapng->first_link;
}

static void see_block(struct inspect_pcapng *pcapng, uint8_t *block)
{
    switch (get32(pcapng, block)) {
    case BLOCK_SECTION:
        pcapng->swapped ^= get32(pcapng, block + 8) != BYTE_ORDER_MAGIC;
        pcapng->interfaces = 0;
        break;
    case BLOCK_INTERFACE:
        see_interface(pcapng, block);
        break;
    case BLOCK_PACKET:
        see_packet(pcapng, get32(pcapng, block + 8));
        break;
    case BLOCK_OLD_PACKET:
        see_packet(pcapng, get16(pcapng, block + 8));
        break;
    case BLOCK_SIMPLE_PACKET:
        see_packet(pcapng, 0);
        break;
    default:
        break;
    }
    /* libpcap refuses a length that is too short; here it only must not stall. */
    pcapng->to_next_block = UTIL_MAX(get32(pcapng, block + 4), 12);
}

size_t inspect_pcapng_pass(struct inspect_pcapng *pcapng, uint8_t *bytes, size_t count)
{
    size_t done = 0;

    for (;;) {
        size_t step = UTIL_MIN(pcapng->to_next_block, count - done);

        done += step;
        pcapng->to_next_block -= step;
        if (count - done < INSPECT_PCAPNG_PEEK)
            return done;
        see_block(pcapng, bytes + done);
    }
}

int inspect_pcapng_link(struct inspect_pcapng *pcapng)
{
    if (pcapng->taken == pcapng->queued)
        return pcapng->first_link;
    return pcapng->queue[pcapng->taken++ % INSPECT_PCAPNG_QUEUE];
}
