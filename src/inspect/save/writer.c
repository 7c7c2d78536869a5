#include "inspect/save/writer.h"

#include "common/util/clock.h"
#include "inspect/source/format.h"

static void put(struct inspect_writer *writer, const void *bytes, size_t count)
{
    struct inspect_out *out = &writer->out;

    writer->size += count;
    for (size_t done = 0, piece; done < count; done += piece) {
        if (out->used == sizeof(out->buffer))
            inspect_out_flush(out);
        piece = UTIL_MIN(count - done, sizeof(out->buffer) - out->used);
        memcpy(out->buffer + out->used, (const char *)bytes + done, piece);
        out->used += piece;
    }
}

#define PUT(writer, type, ...) put(writer, (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__}))

static uint32_t padded(size_t size)
{
    return ((uint32_t)size + 3) & ~3U;
}

static void put_padded(struct inspect_writer *writer, const void *bytes, size_t count)
{
    put(writer, bytes, count);
    put(writer, "\0\0\0", padded(count) - count);
}

static void put_option(struct inspect_writer *writer, uint16_t code, const void *value, size_t size)
{
    PUT(writer, uint16_t, code, (uint16_t)size);
    put_padded(writer, value, size);
}

static void put_interface(struct inspect_writer *writer, int link, const char *name)
{
    uint32_t size = 32 + (name ? 4 + padded(strlen(name)) : 0);

    PUT(writer, uint32_t, INSPECT_BLOCK_INTERFACE, size);
    PUT(writer, uint16_t, (uint16_t)inspect_link_for_file(link), 0);
    PUT(writer, uint32_t, writer->snap);
    if (name)
        put_option(writer, INSPECT_OPTION_INTERFACE_NAME, name, strlen(name));
    put_option(writer, INSPECT_OPTION_TIME_UNIT, &(uint8_t){9}, 1);
    PUT(writer, uint32_t, INSPECT_OPTION_END, size);
}

void inspect_writer_start(struct inspect_writer *writer, int fd, bool pcapng, int link,
                          uint32_t snap)
{
    writer->pcapng = pcapng;
    writer->snap = snap;
    writer->size = writer->out.used = 0;
    writer->described = 0;
    writer->out.fd = fd;
    writer->out.error = 0;
    if (pcapng) {
        PUT(writer, uint32_t, INSPECT_BLOCK_SECTION, 28, INSPECT_PCAPNG_BYTE_ORDER);
        PUT(writer, uint16_t, 1, 0);
        PUT(writer, uint32_t, UINT32_MAX, UINT32_MAX, 28); /* a section of unknown length */
    } else {
        PUT(writer, uint32_t, INSPECT_PCAP_NANOSECONDS);
        PUT(writer, uint16_t, 2, 4);
        PUT(writer, uint32_t, 0, 0, snap, (uint32_t)inspect_link_for_file(link));
    }
}

static uint32_t interface_of(struct inspect_writer *writer, const struct inspect_record *record)
{
    if (record->interface >= writer->number_count) {
        uint32_t count = 2 * record->interface + 1;

        writer->numbers = util_resize(writer->numbers, count, sizeof(uint32_t));
        writer->interfaces = util_resize(writer->interfaces, count, sizeof(*writer->interfaces));
        while (writer->number_count < count)
            writer->numbers[writer->number_count++] = 0;
    }

    uint32_t *number = &writer->numbers[record->interface];

    if (!*number) {
        writer->interfaces[writer->interface_count] =
            (struct inspect_written_interface){record->link, record->interface_name};
        *number = ++writer->interface_count;
    }
    return *number - 1;
}

void inspect_writer_add(struct inspect_writer *writer, const struct inspect_record *record)
{
    uint32_t captured = UTIL_MIN(record->captured, writer->snap);
    uint32_t interface = interface_of(writer, record);

    if (!writer->pcapng) {
        PUT(writer, uint32_t, (uint32_t)(record->time / UTIL_SECOND),
            (uint32_t)(record->time % UTIL_SECOND), captured, record->length);
        put(writer, record->bytes, captured);
        return;
    }
    for (; writer->described <= interface; writer->described++)
        put_interface(writer, writer->interfaces[writer->described].link,
                      writer->interfaces[writer->described].name);

    uint32_t flags = record->direction;
    uint32_t size = 32 + padded(captured) + (flags ? 12 : 0);

    PUT(writer, uint32_t, INSPECT_BLOCK_PACKET, size, interface, (uint32_t)(record->time >> 32),
        (uint32_t)record->time, captured, record->length);
    put_padded(writer, record->bytes, captured);
    if (flags) {
        put_option(writer, INSPECT_OPTION_PACKET_FLAGS, &flags, sizeof(flags));
        PUT(writer, uint32_t, INSPECT_OPTION_END);
    }
    PUT(writer, uint32_t, size);
}

int inspect_writer_finish(struct inspect_writer *writer, int link)
{
    if (writer->pcapng && !writer->described) /* libpcap refuses a file with none */
        put_interface(writer, link, NULL);
    inspect_out_flush(&writer->out);
    return writer->out.error;
}

void inspect_writer_clear(struct inspect_writer *writer)
{
    free(writer->numbers);
    free(writer->interfaces);
    writer->numbers = NULL;
    writer->interfaces = NULL;
    writer->number_count = writer->interface_count = 0;
}
