#include "inspect/print/out.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#define ONES(p) p "0" p "1" p "2" p "3" p "4" p "5" p "6" p "7" p "8" p "9"
#define TENS(p) \
    ONES(p "0") \
    ONES(p "1") \
    ONES(p "2") ONES(p "3") ONES(p "4") ONES(p "5") ONES(p "6") ONES(p "7") ONES(p "8") ONES(p "9")
#define HUNDREDS(p) \
    TENS(p "0")     \
    TENS(p "1")     \
    TENS(p "2") TENS(p "3") TENS(p "4") TENS(p "5") TENS(p "6") TENS(p "7") TENS(p "8") TENS(p "9")

/* "0000" to "9999" */
const char inspect_four_digits[40001] = HUNDREDS("0") HUNDREDS("1") HUNDREDS("2") HUNDREDS("3")
    HUNDREDS("4") HUNDREDS("5") HUNDREDS("6") HUNDREDS("7") HUNDREDS("8") HUNDREDS("9");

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
