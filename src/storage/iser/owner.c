/*
 * A local peer's user is the owner of its socket. It is read from /proc/net, which, unlike
 * sock_diag, makes the kernel load no module.
 */
#include "storage/iser/owner.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <verbena/wire.h>

#include "common/host/host.h"
#include "common/host/user.h"
#include "storage/iser/target/target.h"

#define SCANS 3 /* a table that changes while it is read can skip a row */
#define ONLY_OWNER "; without --listen or CHAP, only our own user and root are admitted"
#define OTHER_USER "it is another user's" ONLY_OWNER
#define UNKNOWN_USER "its user cannot be learnt" ONLY_OWNER

struct endpoint {
    struct in6_addr address;
    uint16_t port;
};

struct socket_row {
    struct endpoint local, remote;
    unsigned long state, uid, inode;
};

/* What the rows that concern a peer say. */
struct search {
    struct endpoint ours, theirs;
    bool found, foreign, receives_udp;
    bool incomplete; /* a table exists, and could not be opened */
};

/* ADDRESS:PORT in hexadecimal, the address as one or four words in the host's byte order. */
static bool parse_endpoint(const char *text, struct endpoint *out)
{
    size_t digits = strcspn(text, ":");
    uint32_t words[4] = {0};

    if ((digits != 8 && digits != 32) || !text[digits])
        return false;
    for (size_t i = 0; i < digits / 8; i++) {
        char word[9] = "";

        words[i] = (uint32_t)strtoul(memcpy(word, text + 8 * i, 8), NULL, 16);
    }
    if (digits == 8)
        out->address = util_address_from_ipv4(words);
    else
        memcpy(&out->address, words, sizeof(words));
    out->port = (uint16_t)strtoul(text + digits + 1, NULL, 16);
    return true;
}

static bool parse_row(char *line, struct socket_row *row)
{
    char *fields[10], *rest;

    for (size_t i = 0; i < UTIL_COUNT(fields); i++)
        if (!(fields[i] = strtok_r(i ? NULL : line, " ", &rest)))
            return false;
    row->state = strtoul(fields[3], NULL, 16);
    row->uid = strtoul(fields[7], NULL, 10);
    row->inode = strtoul(fields[9], NULL, 10);
    return parse_endpoint(fields[1], &row->local) && parse_endpoint(fields[2], &row->remote);
}

static void scan(const char *protocol,
                 void (*visit)(struct search *search, const struct socket_row *row),
                 struct search *search)
{
    for (int six = 0; six < 2; six++) {
        char path[32], line[256];
        struct socket_row row;

        snprintf(path, sizeof(path), "/proc/net/%s%s", protocol, six ? "6" : "");
        FILE *table = fopen(path, "re");
        search->incomplete |= !table && errno != ENOENT;
        while (table && fgets(line, sizeof(line), table))
            if (parse_row(line, &row))
                visit(search, &row);
        if (table)
            fclose(table);
    }
}

static bool same_endpoint(const struct endpoint *a, const struct endpoint *b)
{
    return a->port == b->port && util_address_equal(&a->address, &b->address);
}

static bool is_ours(const struct socket_row *row)
{
    return row->uid == geteuid();
}

static void count(struct search *search, const struct socket_row *row)
{
    search->found = true;
    search->foreign |= row->uid != 0 && !is_ours(row);
}

/* A socket that has been closed shows no inode, and uid 0. */
static void visit_tcp(struct search *search, const struct socket_row *row)
{
    if (row->state == TCP_ESTABLISHED && row->inode &&
        same_endpoint(&row->local, &search->theirs) && same_endpoint(&row->remote, &search->ours))
        count(search, row);
}

static bool covers(const struct in6_addr *bound, const struct in6_addr *address)
{
    return util_address_equal(bound, address) || IN6_IS_ADDR_UNSPECIFIED(bound) ||
           (util_address_is_ipv4(bound) && util_address_is_ipv4(address) && !bound->s6_addr32[3]);
}

static void visit_udp(struct search *search, const struct socket_row *row)
{
    if (row->local.port != VERBENA_ROCE_PORT)
        return;
    if (covers(&row->local.address, &search->theirs.address))
        count(search, row);
    search->receives_udp |= covers(&row->local.address, &search->ours.address) && is_ours(row);
}

static struct endpoint endpoint_of(const struct sockaddr_storage *address)
{
    struct endpoint out;

    out.address = util_address_of((const struct sockaddr *)address, &out.port);
    return out;
}

/*
 * On RoCE the peer is whoever receives our packets: the holder of port 4791 at its address. If our
 * user does not hold that port at our address, the request has come through our own broker, which
 * serves no other user.
 */
static const char *screen_on_own_device(const struct iser_link *link)
{
    struct search search = {.ours = endpoint_of(&link->local), .theirs = endpoint_of(&link->peer)};

    if (!host_uid_is_mapped(geteuid()))
        return UNKNOWN_USER;
    if (!link->over_tcp) {
        search.theirs.address = link->peer_gid;
        if (!host_is_local(&link->peer_gid))
            return "it is on another host" ONLY_OWNER;
    }
    for (int i = 0; i < SCANS && !search.found; i++)
        scan(link->over_tcp ? "tcp" : "udp", link->over_tcp ? visit_tcp : visit_udp, &search);
    if (search.incomplete)
        return "cannot open /proc/net to learn its user (see 'ulimit -n')";
    if (!search.found)
        return UNKNOWN_USER;
    return search.foreign && (link->over_tcp || search.receives_udp) ? OTHER_USER : NULL;
}

static const char *screen_on_adapter(const struct iser_link *link)
{
    return link->rdma ? UNKNOWN_USER : screen_on_own_device(link);
}

void iser_target_admit_only_owner(struct verbena_iser_target *target, bool on_own_device)
{
    target->screen = on_own_device ? screen_on_own_device : screen_on_adapter;
}
