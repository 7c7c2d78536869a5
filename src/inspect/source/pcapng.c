/* The pcapng format. libpcap hides a packet's interface, and refuses interfaces that differ. */
#include "common/util/clock.h"
#include "common/util/text.h"
#include "inspect/source/format.h"
#include "wire/bytes.h"

enum {
    BLOCK_MIN = 12, /* its type, and its length twice */
    BLOCK_MAX = 16 << 20,
    INTERFACES_MAX = 65536,
    NAME_SIZE = 64,
};

struct option {
    uint16_t code, size;
    const uint8_t *value;
};

static size_t padded(size_t size)
{
    return (size + 3) & ~(size_t)3;
}

static bool next_option(const struct inspect_reader *reader, struct wire_cursor *body,
                        struct option *option)
{
    const uint8_t *at = wire_take(body, 4);

    if (!at)
        return false;
    option->code = inspect_reader_get16(reader, at);
    option->size = inspect_reader_get16(reader, at + 2);
    option->value = wire_take(body, padded(option->size));
    return option->value && option->code != INSPECT_OPTION_END;
}

/* A negative power of 10, or with the high bit of 2. Returns 0 for one that is too small. */
static uint64_t ticks_in_a_second(uint8_t unit)
{
    uint64_t ticks = 1;

    for (unsigned i = 0; i < (unit & 0x7fU); i++)
        if (__builtin_mul_overflow(ticks, unit & 0x80 ? 2 : 10, &ticks))
            return 0;
    return ticks;
}

static bool read_interface(struct inspect_reader *reader, struct wire_cursor body)
{
    const uint8_t *at = wire_take(&body, 8);

    if (!at)
        return inspect_reader_fail(reader, "an interface's block is too short");
    if (reader->interface_count == INTERFACES_MAX)
        return inspect_reader_fail(reader, "it has more than 65,536 interfaces");
    if (!(reader->interface_count & (reader->interface_count + 1)))
        reader->interfaces = util_resize(reader->interfaces, 2 * reader->interface_count + 1,
                                         sizeof(*reader->interfaces));

    struct inspect_interface *interface = &reader->interfaces[reader->interface_count++];

    *interface = (struct inspect_interface){
        .link = inspect_link_from_file(inspect_reader_get16(reader, at)),
        .snap = inspect_reader_get32(reader, at + 4),
        .ticks = UTIL_SECOND / UTIL_US,
    };
    reader->known_link |= verbena_link_known(interface->link);
    for (struct option option; next_option(reader, &body, &option);) {
        const char *text = (const char *)option.value;

        if (option.code == INSPECT_OPTION_INTERFACE_NAME && option.size && !interface->name) {
            interface->name = util_text_printable(util_allocate(NAME_SIZE), NAME_SIZE, text,
                                                  strnlen(text, option.size));
        } else if (option.code == INSPECT_OPTION_TIME_UNIT && option.size == 1) {
            interface->ticks = ticks_in_a_second(*option.value);
        } else if (option.code == INSPECT_OPTION_TIME_OFFSET && option.size == 8) {
            memcpy(&interface->offset, option.value, 8);
            if (reader->swapped)
                interface->offset = __builtin_bswap64(interface->offset);
        }
    }
    return interface->ticks || inspect_reader_fail(reader, "an interface's time unit is too small");
}

/* Its seconds have 32 bits, as in pcap, so that differences of times cannot overflow. */
static uint64_t time_of(const struct inspect_interface *interface, uint64_t stamp)
{
    uint64_t ticks = interface->ticks, fraction = stamp % ticks;
    uint32_t seconds = (uint32_t)(stamp / ticks + interface->offset);

    if (ticks <= UINT32_MAX)
        return seconds * UTIL_SECOND + fraction * UTIL_SECOND / ticks;
    return seconds * UTIL_SECOND + (uint64_t)((long double)fraction * UTIL_SECOND / ticks);
}

static bool read_packet(struct inspect_reader *reader, uint32_t type, struct wire_cursor body,
                        struct inspect_record *record)
{
    bool simple = type == INSPECT_BLOCK_SIMPLE_PACKET;
    const uint8_t *at = wire_take(&body, simple ? 4 : 20);
    uint32_t id = 0;

    if (!at)
        return inspect_reader_fail(reader, "a frame's block is too short");
    if (!simple)
        id = type == INSPECT_BLOCK_PACKET ? inspect_reader_get32(reader, at)
                                          : inspect_reader_get16(reader, at);
    if (id >= reader->interface_count - reader->section_start)
        return inspect_reader_fail(reader, "a frame names an interface that the file lacks");
    record->interface = reader->section_start + id;

    const struct inspect_interface *interface = &reader->interfaces[record->interface];

    record->link = interface->link;
    record->interface_name = interface->name;
    record->length = inspect_reader_get32(reader, at + (simple ? 0 : 16));
    if (simple) {
        record->captured = UTIL_MIN(record->length, interface->snap ?: UINT32_MAX);
    } else {
        record->captured = inspect_reader_get32(reader, at + 12);
        record->time = time_of(interface, (uint64_t)inspect_reader_get32(reader, at + 4) << 32 |
                                              inspect_reader_get32(reader, at + 8));
    }
    if (!(record->bytes = wire_take(&body, padded(record->captured))))
        return inspect_reader_fail(reader, "a frame is longer than its block");
    record->captured = UTIL_MIN(record->captured, INSPECT_SNAP_MAX);
    for (struct option option; !simple && next_option(reader, &body, &option);)
        if (option.code == INSPECT_OPTION_PACKET_FLAGS && option.size == 4)
            record->direction = (inspect_reader_get32(reader, option.value) & 3) % 3;
    return true;
}

static bool is_packet(uint32_t type)
{
    return type == INSPECT_BLOCK_PACKET || type == INSPECT_BLOCK_SIMPLE_PACKET ||
           type == INSPECT_BLOCK_OLD_PACKET;
}

/* `record` is filled in if `*type` is a packet's. */
static bool read_block(struct inspect_reader *reader, uint32_t *type, struct inspect_record *record)
{
    const uint8_t *block = inspect_input_peek(reader->input, BLOCK_MIN);

    if (!block)
        return false;
    *type = inspect_reader_get32(reader, block);
    if (*type == INSPECT_BLOCK_SECTION) {
        reader->section_start = reader->interface_count;
        reader->swapped ^= inspect_reader_get32(reader, block + 8) != INSPECT_PCAPNG_BYTE_ORDER;
        if (inspect_reader_get32(reader, block + 8) != INSPECT_PCAPNG_BYTE_ORDER)
            return inspect_reader_fail(reader, "a section's header names no byte order");
    }

    uint32_t size = inspect_reader_get32(reader, block + 4);

    if (size < BLOCK_MIN || size > BLOCK_MAX || size % 4)
        return inspect_reader_fail(reader, "a block has an impossible length");
    if (!(block = inspect_input_take(reader->input, size)))
        return false;
    if (inspect_reader_get32(reader, block + size - 4) != size)
        return inspect_reader_fail(reader, "a block's two lengths differ");

    struct wire_cursor body = wire_cursor(block + 8, size - BLOCK_MIN);

    if (*type == INSPECT_BLOCK_INTERFACE)
        return read_interface(reader, body);
    return !is_packet(*type) || read_packet(reader, *type, body, record);
}

static bool start(struct inspect_reader *reader)
{
    struct inspect_record none;
    uint32_t type;

    /* A packet that comes before any interface fails. */
    while (!reader->interface_count)
        if (!read_block(reader, &type, &none))
            return false;
    /* Writers describe their interfaces together. This does not wait for a pipe to say more. */
    while (inspect_input_left(reader->input) >= BLOCK_MIN &&
           inspect_reader_get32(reader, inspect_input_peek(reader->input, BLOCK_MIN)) ==
               INSPECT_BLOCK_INTERFACE &&
           read_block(reader, &type, &none))
        continue;
    reader->link = reader->interfaces[0].link;
    return !reader->damage;
}

static bool read_record(struct inspect_reader *reader, struct inspect_record *record)
{
    for (uint32_t type; read_block(reader, &type, record);)
        if (is_packet(type))
            return true;
    return false;
}

const struct inspect_format inspect_pcapng_format = {start, read_record};
