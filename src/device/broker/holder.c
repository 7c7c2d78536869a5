#include "device/broker/holder.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/util/clock.h"
#include "common/util/endpoint.h"
#include "common/util/sys.h"
#include "device/broker/protocol.h"

/* Shorter than a broker keeps the port after its last client. */
#define RECHECK (80 * UTIL_MS)
#define RECHECK_VACANT (5 * UTIL_MS)

struct lines {
    int fd;
    size_t start, end;
    char text[1024];
};

static void open_lines(struct lines *lines, const char *path)
{
    lines->fd = (int)util_syscall(SYS_openat, AT_FDCWD, (long)path, O_RDONLY | O_CLOEXEC, 0, 0);
    lines->start = lines->end = 0;
}

static char *next_line(struct lines *lines)
{
    for (;;) {
        char *line = lines->text + lines->start;
        size_t left = lines->end - lines->start;
        char *end = memchr(line, '\n', left);

        if (end) {
            *end = '\0';
            lines->start += (size_t)(end + 1 - line);
            return line;
        }
        memmove(lines->text, line, left);
        long got = util_read(lines->fd, lines->text + left, sizeof(lines->text) - left);
        if (got <= 0)
            return NULL;
        lines->start = 0;
        lines->end = left + (size_t)got;
    }
}

struct broker_survey broker_survey(const struct in6_addr *scope)
{
    static const char start[] = " @verbena-broker-";
    struct broker_survey survey = {0};
    struct lines lines;
    int saved = errno;

    open_lines(&lines, "/proc/thread-self/net/unix");
    for (char *line; !survey.own && (line = next_line(&lines));) {
        const char *found = strstr(line, start);

        /* Connections bear their listener's name, but not its flag. */
        if (!found || !strstr(line, " 00010000 "))
            continue;
        survey.label = strtoull(found + strlen(start), NULL, 10);
        struct util_unix_name name = broker_lock_name(survey.label, scope);
        if (strcmp(found + strlen(" @"), name.address.sun_path + 1) != 0)
            continue;
        int fd = broker_connect(&name);
        survey.own = fd >= 0;
        survey.others |= fd == -EACCES;
        util_close(&fd);
    }
    util_close(&lines.fd);
    errno = saved;
    return survey;
}

/* In the order in which one hides another. */
enum owner {
    NOBODY,
    OWN_USER,
    OTHER_USER,
};

/* /proc prints an address as words in the machine's byte order. */
static bool covers(const char *hex, size_t digits, const struct in6_addr *address)
{
    struct in6_addr bound = {0};

    for (size_t i = 0; i < digits / 8 && i < 4; i++) {
        char word[9] = "";

        bound.s6_addr32[i] = (uint32_t)strtoul(memcpy(word, hex + 8 * i, 8), NULL, 16);
    }
    if (digits == 8)
        bound = util_address_from_ipv4(&bound);
    if (util_address_is_ipv4(&bound) && !bound.s6_addr32[3])
        return util_address_is_ipv4(address);
    return IN6_IS_ADDR_UNSPECIFIED(&bound) || util_address_equal(&bound, address);
}

static const char *field(const char *line, unsigned index)
{
    for (line += strspn(line, " "); index; index--) {
        line += strcspn(line, " ");
        line += strspn(line, " ");
    }
    return line;
}

static enum owner owner_in(const char *path, const struct in6_addr *address)
{
    enum {
        LOCAL_ADDRESS = 1,
        UID = 7
    };
    enum owner owner = NOBODY;
    uid_t own = geteuid();
    struct lines lines;

    open_lines(&lines, path);
    /* A kernel without IPv6 lacks the table. One that cannot be read may hide anybody. */
    if (lines.fd < 0)
        return lines.fd == -ENOENT ? NOBODY : OTHER_USER;
    for (const char *line; (line = next_line(&lines));) {
        const char *local = field(line, LOCAL_ADDRESS);
        size_t digits = strcspn(local, ":");

        if (local[digits] && strtoul(local + digits + 1, NULL, 16) == VERBENA_ROCE_PORT &&
            covers(local, digits, address) && owner != OTHER_USER)
            owner = strtoul(field(line, UID), NULL, 10) == own ? OWN_USER : OTHER_USER;
    }
    util_close(&lines.fd);
    return owner;
}

bool broker_holder_allows(struct broker_holder *holder, const struct in6_addr *address,
                          uint64_t now)
{
    if (now < holder->check_time)
        return holder->allowed;
    enum owner ipv4 = owner_in("/proc/thread-self/net/udp", address);
    enum owner ipv6 = owner_in("/proc/thread-self/net/udp6", address);
    enum owner owner = UTIL_MAX(ipv4, ipv6);

    if (owner != OTHER_USER || holder->was_own) {
        holder->allowed = owner != OTHER_USER;
    } else if (!holder->foreign || !holder->allowed) {
        struct broker_survey survey = broker_survey(address);

        holder->allowed = survey.others && !survey.own;
    }
    holder->foreign = owner == OTHER_USER;
    holder->was_own |= owner == OWN_USER;
    holder->check_time = now + (owner == NOBODY ? RECHECK_VACANT : RECHECK);
    return holder->allowed;
}
