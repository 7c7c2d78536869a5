/* The pcap format, in either byte order. */
#include "common/util/clock.h"
#include "inspect/source/format.h"

#define MICROSECONDS 0xa1b2c3d4
#define MODIFIED 0xa1b2cd34 /* eight more bytes in each record's header */
#define HEADER_SIZE 24

static bool is_magic(uint32_t magic)
{
    return magic == MICROSECONDS || magic == INSPECT_PCAP_NANOSECONDS || magic == MODIFIED;
}

bool inspect_is_pcap(const uint8_t *magic)
{
    uint32_t word;

    memcpy(&word, magic, sizeof(word));
    return is_magic(word) || is_magic(__builtin_bswap32(word));
}

static bool start(struct inspect_reader *reader)
{
    const uint8_t *header = inspect_input_take(reader->input, HEADER_SIZE);

    if (!header)
        return false;
    reader->swapped = !is_magic(inspect_reader_get32(reader, header));

    uint32_t magic = inspect_reader_get32(reader, header);

    reader->unit = magic == INSPECT_PCAP_NANOSECONDS ? 1 : UTIL_US;
    reader->record_header_size = magic == MODIFIED ? 24 : 16;
    /* The high half says whether frames end in an FCS. */
    reader->link = inspect_link_from_file((uint16_t)inspect_reader_get32(reader, header + 20));
    reader->known_link = verbena_link_known(reader->link);
    return inspect_reader_get16(reader, header + 4) == 2 ||
           inspect_reader_fail(reader, "its header names an unknown version of pcap");
}

static bool read_record(struct inspect_reader *reader, struct inspect_record *record)
{
    const uint8_t *header = inspect_input_peek(reader->input, reader->record_header_size);

    if (!header)
        return false;
    record->captured = inspect_reader_get32(reader, header + 8);
    if (record->captured > INSPECT_SNAP_MAX)
        return inspect_reader_fail(reader, "a frame claims more than 262,144 captured bytes");
    if (!(header =
              inspect_input_take(reader->input, reader->record_header_size + record->captured)))
        return false;
    record->time = inspect_reader_get32(reader, header) * UTIL_SECOND +
                   (uint64_t)inspect_reader_get32(reader, header + 4) * reader->unit;
    record->length = inspect_reader_get32(reader, header + 12);
    record->bytes = header + reader->record_header_size;
    return true;
}

const struct inspect_format inspect_pcap_format = {start, read_record};
