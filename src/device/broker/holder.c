#include "device/broker/holder.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/host/user.h"
#include "common/util/apart.h"
#include "common/util/clock.h"
#include "common/util/endpoint.h"
#include "common/util/lines.h"
#include "common/util/sys.h"
#include "device/broker/protocol.h"

/* Shorter than a broker keeps the port after its last client. */
#define RECHECK (80 * UTIL_MS)
#define RECHECK_VACANT (5 * UTIL_MS)

struct broker_survey broker_survey(const struct in6_addr *scope)
{
    static const char start[] = " @verbena-broker-";
    struct broker_survey survey = {0};
    struct util_lines lines;
    UTIL_KEEP_ERRNO;

    survey.error = util_lines_open(&lines, "/proc/thread-self/net/unix");
    for (char *line; !survey.own && (line = util_lines_next(&lines));) {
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
        if (fd == -EMFILE)
            survey.error = fd;
        util_close(&fd);
    }
    util_close(&lines.fd);
    return survey;
}

/* /proc prints an address as words in the machine's byte order. */
static struct in6_addr parse_address(const char *hex, size_t digits)
{
    struct in6_addr address = {0};

    for (size_t i = 0; i < digits / 8 && i < 4; i++) {
        char word[9] = "";

        address.s6_addr32[i] = (uint32_t)strtoul(memcpy(word, hex + 8 * i, 8), NULL, 16);
    }
    return digits == 8 ? util_address_from_ipv4(&address) : address;
}

static bool is_wildcard(const struct in6_addr *address)
{
    return util_address_is_ipv4(address) ? !address->s6_addr32[3]
                                         : IN6_IS_ADDR_UNSPECIFIED(address);
}

static const char *field(const char *line, unsigned index)
{
    for (line += strspn(line, " "); index; index--) {
        line += strcspn(line, " ");
        line += strspn(line, " ");
    }
    return line;
}

static int add_binding(struct broker_holders *holders, struct in6_addr address, bool other_uid)
{
    struct broker_binding *binding = holders->bindings, *end = binding + holders->count;

    while (binding < end && !util_address_equal(&binding->address, &address))
        binding++;
    if (binding == holders->bindings + BROKER_MAX_HOLDERS)
        return -ENOBUFS;
    if (binding == end)
        holders->bindings[holders->count++] = (struct broker_binding){.address = address};
    binding->other_uid |= other_uid;
    return 0;
}

static int read_table(struct broker_holders *holders, const char *path)
{
    enum {
        LOCAL_ADDRESS = 1,
        UID = 7
    };
    uid_t own = geteuid();
    struct util_lines lines;

    int error = util_lines_open(&lines, path);
    for (const char *line; !error && (line = util_lines_next(&lines));) {
        const char *local = field(line, LOCAL_ADDRESS);
        size_t digits = strcspn(local, ":");

        if (local[digits] && strtoul(local + digits + 1, NULL, 16) == VERBENA_ROCE_PORT)
            error = add_binding(holders, parse_address(local, digits),
                                strtoul(field(line, UID), NULL, 10) != own);
    }
    util_close(&lines.fd);
    return error;
}

/* Something that needs a few descriptors for a moment, and gives -EMFILE if it has none. */
struct look {
    int (*run)(void *argument);
    void *argument;
};

static long look_apart(void *argument)
{
    enum {
        DESCRIPTORS_NEEDED = 4
    };
    const struct look *look = argument;

    for (int fd = 0; fd < DESCRIPTORS_NEEDED; fd++)
        util_close(&(int){fd});
    return look->run(look->argument);
}

/* A program that is out of descriptors must still reach its peers. A copy of them can make room. */
static void look_with_room(struct look look)
{
    if (look.run(look.argument) == -EMFILE)
        util_run_apart(look_apart, &look);
}

static int read_tables(void *argument)
{
    struct broker_holders *holders = argument;

    holders->count = 0;
    holders->uid_is_shared = !host_uid_is_mapped(geteuid());
    holders->error = read_table(holders, "/proc/thread-self/net/udp");
    int error = holders->error ?: read_table(holders, "/proc/thread-self/net/udp6");
    /* A kernel without IPv6 lacks the second. */
    if (error != -ENOENT)
        holders->error = error;
    return holders->error;
}

int broker_holders_read(struct broker_holders *holders)
{
    look_with_room((struct look){read_tables, holders});
    return holders->error;
}

static int survey_binding(void *argument)
{
    struct broker_binding *binding = argument;

    binding->survey = broker_survey(&binding->address);
    binding->surveyed = true;
    return binding->survey.error;
}

static const struct broker_survey *survey_of(struct broker_binding *binding)
{
    if (!binding->surveyed)
        look_with_room((struct look){survey_binding, binding});
    return &binding->survey;
}

static bool covers(const struct in6_addr *bound, const struct in6_addr *address, bool local)
{
    return util_address_equal(bound, address) ||
           (local && is_wildcard(bound) &&
            (!util_address_is_ipv4(bound) || util_address_is_ipv4(address)));
}

/* Sets the verdict. Returns false if nobody holds the port there. */
static bool judge(struct broker_holders *holders, struct broker_holder *holder,
                  const struct in6_addr *address, bool local)
{
    bool held = false, own = false;

    holder->foreign = false;
    holder->verdict = local ? holders->error : 0;
    for (unsigned i = 0; i < holders->count && !holder->verdict; i++) {
        struct broker_binding *binding = &holders->bindings[i];

        if (!covers(&binding->address, address, local))
            continue;
        held = true;
        if (!binding->other_uid && (!holders->uid_is_shared || survey_of(binding)->own)) {
            own = true;
            continue;
        }
        const struct broker_survey *survey = survey_of(binding);
        bool served = survey->others && !survey->own && !is_wildcard(&binding->address);

        holder->foreign = true;
        holder->verdict = survey->error ?: served && !holder->was_own ? 0 : -EACCES;
    }
    holder->was_own |= own && !holder->foreign;
    return held;
}

int broker_holder_check(struct broker_holders *holders, struct broker_holder *holder,
                        const struct in6_addr *address, bool local, uint64_t now)
{
    if (now < holder->check_time)
        return holder->verdict;
    /* The kernel takes it for an address of this host. */
    if (is_wildcard(address))
        return -EACCES;
    /* A group's members ask for its packets. */
    if (util_address_is_ipv4(address) ? IN_MULTICAST(ntohl(address->s6_addr32[3]))
                                      : IN6_IS_ADDR_MULTICAST(address))
        return 0;
    uint64_t age = now - holders->read_time;

    /* A broker may have started since. Where the address seems another host's, that is rare. */
    if (!holders->read_time || age >= RECHECK ||
        (local && age >= RECHECK_VACANT &&
         (!judge(holders, &(struct broker_holder){0}, address, local)))) {
        holders->read_time = now;
        broker_holders_read(holders);
    }
    bool held = judge(holders, holder, address, local);

    holder->check_time = holders->read_time + (held || !local ? RECHECK : RECHECK_VACANT);
    return holder->verdict;
}
