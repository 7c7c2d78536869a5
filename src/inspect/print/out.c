#include "inspect/print/out.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

void inspect_out_flush(struct inspect_out *out)
{
    for (size_t done = 0; done < out->used && !out->error;) {
        ssize_t count = write(out->fd, out->buffer + done, out->used - done);

        if (count >= 0)
            done += (size_t)count;
        else if (errno == EAGAIN)
            poll(&(struct pollfd){.fd = out->fd, .events = POLLOUT}, 1, -1);
        else if (errno != EINTR)
            out->error = errno;
    }
    out->used = 0;
}

void inspect_out_text(struct inspect_out *out, const char *text)
{
    for (size_t left = strlen(text), piece; left; left -= piece, text += piece) {
        piece = UTIL_MIN(left, INSPECT_OUT_ROOM);
        inspect_out_end(out, mempcpy(inspect_out_begin(out), text, piece));
    }
}

void inspect_out_format(struct inspect_out *out, const char *format, ...)
{
    char *at = inspect_out_begin(out);
    va_list arguments;

    va_start(arguments, format);

    int length = vsnprintf(at, INSPECT_OUT_ROOM, format, arguments);

    va_end(arguments);
    if (length > 0)
        inspect_out_end(out, at + UTIL_MIN(length, INSPECT_OUT_ROOM - 1));
}

char *inspect_put_long_number(char *at, uint64_t value)
{
    return inspect_put_digits(inspect_put_number(at, value / INSPECT_EIGHT_DIGITS),
                              value % INSPECT_EIGHT_DIGITS, 8);
}

char *inspect_put_host(char *at, const struct in6_addr *host)
{
    static struct entry {
        struct in6_addr host;
        struct inspect_host_text name;
        size_t length;
    } cache[1024];
    uint32_t low = host->s6_addr32[3] ^ host->s6_addr32[1];
    struct entry *entry = &cache[low * 0x9e3779b1U >> 22];

    if (!entry->length || memcmp(&entry->host, host, sizeof(*host)) != 0) {
        entry->host = *host;
        entry->name = inspect_host_text(host);
        entry->length = strlen(entry->name.text);
    }
    return (char *)memcpy(at, &entry->name, sizeof(entry->name)) + entry->length;
}
