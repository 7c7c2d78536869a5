/*
 * Compressed files and archives, through libarchive. Gzip alone goes to zlib: libarchive 3.6 does
 * not check gzip's CRC, so damage to the file would be blamed on the network, and it withholds the
 * last 64 KiB of a file that was cut short.
 */
#include <archive.h>
#include <errno.h>
#include <stdio.h>
#include <zlib.h>

#include "inspect/source/format.h"

#define LAYERS_MAX 4
#define MAGIC_SIZE 4

struct gzip {
    struct inspect_input input;
    z_stream stream;
    bool between; /* two members */
};

struct unpacker {
    struct inspect_input input;
    struct archive *archive;
    uint8_t magic[MAGIC_SIZE]; /* the member's first bytes, which are still to be handed on */
    size_t magic_size;
    bool starved; /* libarchive has asked for more than there is */
};

static bool is_gzip(const uint8_t *magic)
{
    return magic[0] == 0x1f && magic[1] == 0x8b;
}

static size_t read_gzip(struct inspect_input *input, uint8_t *out, size_t size)
{
    struct gzip *gzip = (struct gzip *)input;
    z_stream *stream = &gzip->stream;

    stream->next_out = out;
    stream->avail_out = (uInt)size;
    while (stream->avail_out == size && !*input->fault->damage) {
        int result = inflate(stream, Z_NO_FLUSH);

        if (result == Z_BUF_ERROR) {
            if (!inspect_input_peek(input->below, 1)) {
                input->fault->cut |= !gzip->between;
                break;
            }
            stream->avail_in = (uInt)inspect_input_left(input->below);
            stream->next_in = (Bytef *)inspect_input_take(input->below, stream->avail_in);
        } else if (result == Z_OK || result == Z_STREAM_END) {
            if ((gzip->between = result == Z_STREAM_END))
                inflateReset(stream);
        } else if (gzip->between) { /* padding after the last member, which gzip allows too */
            break;
        } else {
            strcpy(input->fault->damage, "its gzip data is corrupt");
        }
    }
    return size - stream->avail_out;
}

static void close_gzip(struct inspect_input *input)
{
    inflateEnd(&((struct gzip *)input)->stream);
}

static struct inspect_input *open_gzip(struct inspect_input *below)
{
    struct gzip *gzip = util_allocate(sizeof(*gzip));

    gzip->input = (struct inspect_input){
        .read = read_gzip, .close = close_gzip, .below = below, .fault = below->fault};
    inflateInit2(&gzip->stream, 16 + MAX_WBITS); /* if it fails, so does inflate */
    return &gzip->input;
}

static la_ssize_t feed_archive(struct archive *archive, void *context, const void **bytes)
{
    struct unpacker *unpacker = context;
    struct inspect_input *below = unpacker->input.below;

    (void)archive;
    unpacker->starved = !inspect_input_peek(below, 1);

    size_t count = inspect_input_left(below);

    *bytes = inspect_input_take(below, count);
    return (la_ssize_t)count;
}

static void note_failure(struct unpacker *unpacker)
{
    struct inspect_input_fault *fault = unpacker->input.fault;

    if (unpacker->starved)
        fault->cut = true;
    else if (!*fault->damage)
        snprintf(fault->damage, sizeof(fault->damage), "it cannot be unpacked (%s)",
                 archive_error_string(unpacker->archive) ?: "corrupt data");
}

/* Goes to the next member that may be a capture. A compressed file has one, whatever it holds. */
static bool find_member(struct unpacker *unpacker)
{
    struct archive *archive = unpacker->archive;
    struct archive_entry *entry;
    int result;

    while ((result = archive_read_next_header(archive, &entry)) == ARCHIVE_OK ||
           result == ARCHIVE_WARN) {
        la_ssize_t count = archive_read_data(archive, unpacker->magic, MAGIC_SIZE);

        if (count < 0)
            break;
        if (archive_format(archive) == ARCHIVE_FORMAT_RAW ||
            (count == MAGIC_SIZE &&
             (inspect_format_of(unpacker->magic) || is_gzip(unpacker->magic)))) {
            unpacker->magic_size = (size_t)count;
            return true;
        }
    }
    if (result != ARCHIVE_EOF)
        note_failure(unpacker);
    return false;
}

static size_t read_archive(struct inspect_input *input, uint8_t *out, size_t size)
{
    struct unpacker *unpacker = (struct unpacker *)input;
    la_ssize_t count = (la_ssize_t)unpacker->magic_size;

    if (count) {
        memcpy(out, unpacker->magic, unpacker->magic_size);
        unpacker->magic_size = 0;
    } else {
        /* A failure loses all that the same call has read, so each asks for little. */
        count = archive_read_data(unpacker->archive, out, UTIL_MIN(size, 16384));
    }
    if (count < 0)
        note_failure(unpacker);
    else if (!count && find_member(unpacker))
        input->fault->second = true;
    else if (!count) /* gzip's CRC follows a tar archive's padding */
        while (inspect_input_peek(input->below, 1))
            inspect_input_take(input->below, inspect_input_left(input->below));
    return (size_t)UTIL_MAX(count, 0);
}

static void close_archive(struct inspect_input *input)
{
    archive_read_free(((struct unpacker *)input)->archive);
}

/* Sets `*packed` to whether libarchive has undone anything. */
static struct inspect_input *open_archive(struct inspect_input *below, bool *packed)
{
    /* Not archive_read_support_filter_all, which would run other programs. */
    static int (*const kinds[])(struct archive *) = {
        archive_read_support_filter_bzip2,
        archive_read_support_filter_compress,
        archive_read_support_filter_lz4,
        archive_read_support_filter_lzip,
        archive_read_support_filter_lzma,
        archive_read_support_filter_xz,
        archive_read_support_filter_zstd,
        archive_read_support_format_empty,
        archive_read_support_format_raw,
        archive_read_support_format_tar,
        archive_read_support_format_zip_streamable,
    };
    struct unpacker *unpacker = util_allocate(sizeof(*unpacker));
    struct archive *archive = unpacker->archive = archive_read_new();
    struct inspect_input *input = &unpacker->input;

    *input = (struct inspect_input){
        .read = read_archive, .close = close_archive, .below = below, .fault = below->fault};
    if (!archive) {
        input->fault->error = ENOMEM;
        input->ended = true;
        *packed = false;
        return input;
    }
    for (size_t i = 0; i < UTIL_COUNT(kinds); i++)
        kinds[i](archive);

    bool opened = archive_read_open(archive, unpacker, NULL, feed_archive, NULL) == ARCHIVE_OK;

    if (!opened)
        note_failure(unpacker);
    input->ended = !opened || !find_member(unpacker);

    bool raw = archive_format(archive) == ARCHIVE_FORMAT_RAW;

    if (input->ended && !raw && archive_format(archive) != ARCHIVE_FORMAT_EMPTY &&
        !input->fault->cut && !*input->fault->damage)
        strcpy(input->fault->damage, "it is an archive that holds no pcap or pcapng file");
    *packed = !raw || archive_filter_count(archive) > 1;
    return input;
}

struct inspect_input *inspect_input_unpack(struct inspect_input *input)
{
    const uint8_t *magic;
    bool packed = true;

    for (unsigned i = 0;
         i < LAYERS_MAX && packed && (magic = inspect_input_peek(input, MAGIC_SIZE)) &&
         !inspect_format_of(magic);
         i++)
        input = is_gzip(magic) ? open_gzip(input) : open_archive(input, &packed);
    return input;
}
