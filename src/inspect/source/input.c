#include "inspect/source/input.h"

#include <errno.h>
#include <stdio_ext.h>
#include <sys/stat.h>
#include <unistd.h>

static size_t read_file(struct inspect_input *input, uint8_t *out, size_t size)
{
    for (;;) {
        if (!input->regular)
            inspect_wait(input->fd, input->idle);
        if (inspect_interrupted)
            return 0;

        ssize_t count = read(input->fd, out, size);

        if (count >= 0) {
            input->consumed += (size_t)count;
            return (size_t)count;
        }
        if (errno != EINTR && errno != EAGAIN) {
            input->error = errno;
            return 0;
        }
    }
}

static size_t read_gzip(struct inspect_input *input, uint8_t *out, size_t size)
{
    z_stream *gzip = input->gzip;

    gzip->next_out = out;
    gzip->avail_out = (uInt)size;
    while (gzip->avail_out == size && !input->gzip_broken) {
        int result = inflate(gzip, Z_NO_FLUSH);

        if (result == Z_STREAM_END) { /* another member may follow */
            input->gzip_between = true;
            inflateReset(gzip);
        } else if (result == Z_BUF_ERROR) {
            gzip->next_in = input->compressed;
            gzip->avail_in = (uInt)read_file(input, input->compressed, sizeof(input->compressed));
            if (!gzip->avail_in) {
                input->gzip_cut = !input->gzip_between;
                break;
            }
        } else if (result == Z_OK) {
            input->gzip_between = false;
        } else if (input->gzip_between) { /* padding after the last member, which gzip allows too */
            break;
        } else {
            input->gzip_broken = true;
        }
    }
    return size - gzip->avail_out;
}

/* Adds to the `count` bytes in `out` until there are `least`, or the file ends. */
static size_t fill(struct inspect_input *input, uint8_t *out, size_t count, size_t least,
                   size_t size)
{
    for (size_t more = 1; count < least && more; count += more)
        more = (input->gzip ? read_gzip : read_file)(input, out + count, size - count);
    return count;
}

static ssize_t read_stream(void *cookie, char *buffer, size_t size)
{
    struct inspect_input *input = cookie;
    uint8_t *out = (uint8_t *)buffer;
    size_t count = input->held_count;

    if (size < INSPECT_PCAPNG_PEEK) /* stdio asks for its whole buffer */
        return -1;
    size = UTIL_MIN(size, INSPECT_INPUT_BUFFER);
    memcpy(out, input->held, count);
    input->held_count = 0;
    count = fill(input, out, count, 1, size);
    if (input->pcapng) {
        size_t done = inspect_pcapng_pass(input->pcapng, out, count);

        if (!done) {
            count = fill(input, out, count, INSPECT_PCAPNG_PEEK, size);
            done = inspect_pcapng_pass(input->pcapng, out, count);
        }
        if (done) { /* otherwise the file ends here */
            input->held_count = count - done;
            memcpy(input->held, out + done, input->held_count);
            count = done;
        }
    }
    input->produced += count;
    return (ssize_t)count;
}

static int close_stream(void *cookie)
{
    struct inspect_input *input = cookie;

    if (input->gzip)
        inflateEnd(input->gzip);
    free(input->gzip);
    free(input->pcapng);
    input->gzip = NULL;
    input->pcapng = NULL;
    return 0;
}

static void start_gzip(struct inspect_input *input)
{
    input->gzip = inspect_new(sizeof(*input->gzip));
    input->gzip_broken = inflateInit2(input->gzip, 16 + MAX_WBITS) != Z_OK;
    input->gzip->next_in = memcpy(input->compressed, input->magic, input->held_count);
    input->gzip->avail_in = (uInt)input->held_count;
    memset(input->magic, 0, sizeof(input->magic));
}

FILE *inspect_input_open(struct inspect_input *input)
{
    const size_t size = sizeof(input->magic);
    struct stat status;

    if (!fstat(input->fd, &status) && S_ISREG(status.st_mode)) {
        input->regular = true;
        input->size = (uint64_t)status.st_size;
    }
    input->held_count = fill(input, input->magic, 0, size, size);
    if (!memcmp(input->magic, "\x1f\x8b", 2)) {
        start_gzip(input);
        input->held_count = fill(input, input->magic, 0, size, size);
    }
    memcpy(input->held, input->magic, size);
    if (!memcmp(input->magic, "\n\r\r\n", size))
        input->pcapng = inspect_new(sizeof(*input->pcapng));

    FILE *stream = fopencookie(input, "r",
                               (cookie_io_functions_t){.read = read_stream, .close = close_stream});

    if (!stream) {
        close_stream(input);
        return NULL;
    }
    setvbuf(stream, input->buffer, _IOFBF, sizeof(input->buffer));
    __fsetlocking(stream, FSETLOCKING_BYCALLER);
    return stream;
}
