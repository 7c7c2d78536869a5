/* Ports in the host's TCP and UDP spaces, and sharing one with the program's own socket. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/util/lines.h"
#include "common/util/random.h"
#include "common/util/sys.h"
#include "device/cm/internal.h"
#include "device/cm/port.h"

enum {
    EPHEMERAL_TRIES = 16
};

bool cm_port_default_ipv6_only(void)
{
    int fd = util_socket(AF_INET6, SOCK_DGRAM);
    bool only = util_get_option(fd, IPPROTO_IPV6, IPV6_V6ONLY) > 0;

    util_close(&fd);
    return only;
}

static int open_holder(const struct cm_port *port)
{
    bool ipv4 = util_address_is_ipv4(&port->reach.address);
    int fd = util_socket(ipv4 ? AF_INET : AF_INET6, port->type);

    if (!ipv4)
        util_set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, port->reach.ipv6_only);
    /* Nobody reads what is sent to it. */
    if (port->type == SOCK_DGRAM)
        util_set_option(fd, SOL_SOCKET, SO_RCVBUF, 0);
    return fd;
}

static int bind_holder(int fd, const struct cm_port *port)
{
    return util_bind(fd, &port->reach.address, port->number);
}

int cm_port_try(const struct cm_port *port)
{
    int fd = open_holder(port);
    int error = fd < 0 ? fd : bind_holder(fd, port);

    util_close(&fd);
    return error;
}

/* The program's sockets */

static bool is_programs_socket_on(int fd, const struct cm_port *port)
{
    struct cm_reach reach;
    uint16_t number;

    if (util_local_endpoint(fd, &reach.address, &number))
        return false;
    for (const struct cm_port *own = cm_ports_numbered(port->cm, port->number); own;
         own = own->next)
        if (own->fd == fd)
            return false;
    reach.ipv6_only = util_get_option(fd, IPPROTO_IPV6, IPV6_V6ONLY) > 0;
    return number == port->number && util_get_option(fd, SOL_SOCKET, SO_TYPE) == port->type &&
           cm_reaches_overlap(&reach, &port->reach);
}

/* Calls `visit` for each of the program's sockets on the port. Returns whether any gave true. */
static bool visit_programs_sockets(const struct cm_port *port, bool (*visit)(int fd))
{
    struct engine_lock entered = engine_suspend(port->cm->engine);
    DIR *directory = opendir("/proc/self/fd");
    bool any = false;

    for (const struct dirent *entry; directory && (entry = readdir(directory));) {
        char *end;
        int fd = (int)strtol(entry->d_name, &end, 10);

        if (!*end && is_programs_socket_on(fd, port))
            any |= visit(fd);
    }
    if (directory)
        closedir(directory);
    engine_resume(port->cm->engine, entered);
    return any;
}

static bool allow_sharing(int fd)
{
    util_set_option(fd, SOL_SOCKET, SO_REUSEPORT, 1);
    return true;
}

static bool has_no_peer(int fd)
{
    return util_peer_endpoint(fd, &(struct in6_addr){0}, NULL);
}

/*
 * A TCP holder never listens, so the program's socket gets every connection. A UDP one would get a
 * share of the datagrams, unless it is connected to a peer that sends none.
 */
static void stand_aside(const struct cm_port *port)
{
    enum {
        SILENT_PORT = 1
    };
    const struct in6_addr *bound = &port->reach.address;
    struct in6_addr self = cm_is_wildcard(bound) ? cm_loopback_like(bound) : *bound;
    struct sockaddr_storage peer;
    socklen_t length = util_socket_address(&peer, &self, SILENT_PORT);

    if (port->type == SOCK_DGRAM)
        util_syscall(SYS_connect, port->fd, (long)&peer, length, 0, 0);
}

bool cm_port_share(struct cm *cm, int fd, const struct sockaddr *address)
{
    struct cm_port wanted = {.cm = cm, .type = util_get_option(fd, SOL_SOCKET, SO_TYPE)};
    bool shared = false;

    wanted.reach.address = util_address_of(address, &wanted.number);
    wanted.reach.ipv6_only = util_get_option(fd, IPPROTO_IPV6, IPV6_V6ONLY) > 0;
    /* If another of the program's sockets is in the way, EADDRINUSE stands. */
    if (cm->separate_ports || cm->handshake->over_tcp ||
        (util_get_option(fd, SOL_SOCKET, SO_REUSEPORT) <= 0 &&
         visit_programs_sockets(&wanted, has_no_peer)))
        return false;
    for (const struct cm_port *port = cm_ports_numbered(cm, wanted.number); port;
         port = port->next) {
        bool offered = port->chosen || port->id->state <= CM_LISTENING;

        if (offered && port->type == wanted.type &&
            cm_reaches_overlap(&port->reach, &wanted.reach)) {
            shared = allow_sharing(port->fd) && allow_sharing(fd);
            stand_aside(port);
        }
    }
    return shared;
}

/* Holding */

/* Whether a table of /proc/net lists a socket with this local port, or cannot be read. */
static bool is_listed(const char *table, uint16_t number)
{
    struct util_lines lines;
    int error = util_lines_open(&lines, table);
    bool found = error && error != -ENOENT;
    char wanted[sizeof(":FFFF ")];

    snprintf(wanted, sizeof(wanted), ":%04X ", number);
    for (const char *line; !found && (line = util_lines_next(&lines));) {
        const char *row = strchr(line, ':'), *local = row ? strchr(row + 1, ':') : NULL;

        found = local && !strncmp(local, wanted, strlen(wanted));
    }
    util_close(&lines.fd);
    return found;
}

/*
 * SO_REUSEADDR gets past connections that have ended, but also past another process's socket that
 * has it and has yet to listen. The kernel's tables list the first kind and not the second.
 */
static bool old_connections_remain(const struct cm_port *port)
{
    struct engine_lock entered = engine_suspend(port->cm->engine);
    bool listed = port->type == SOCK_STREAM && (is_listed("/proc/net/tcp", port->number) ||
                                                is_listed("/proc/net/tcp6", port->number));

    engine_resume(port->cm->engine, entered);
    return listed;
}

/* Sets SO_REUSEADDR on the holders of ids that share the port. Returns whether there are any. */
static bool let_siblings_share(const struct cm_port *port, bool on)
{
    bool any = false;

    for (const struct cm_port *other = cm_ports_numbered(port->cm, port->number); other;
         other = other->next) {
        if (cm_ports_meet(port, other)) {
            util_set_option(other->fd, SOL_SOCKET, SO_REUSEADDR, on);
            any = true;
        }
    }
    return any;
}

static int hold_numbered(struct cm_port *port)
{
    int error = bind_holder(port->fd, port);

    if (error != -EADDRINUSE)
        return error;
    bool shared = !port->cm->handshake->over_tcp && visit_programs_sockets(port, allow_sharing);
    if (shared) {
        allow_sharing(port->fd);
        error = bind_holder(port->fd, port);
    }
    if (error == -EADDRINUSE && (let_siblings_share(port, true) || old_connections_remain(port))) {
        util_set_option(port->fd, SOL_SOCKET, SO_REUSEADDR, 1);
        error = bind_holder(port->fd, port);
        util_set_option(port->fd, SOL_SOCKET, SO_REUSEADDR, 0);
        let_siblings_share(port, false);
    } else if (error == -EADDRINUSE) {
        /* A closing connection may have gone while the tables were read. */
        error = bind_holder(port->fd, port);
    }
    if (shared && !error)
        stand_aside(port);
    return error;
}

/* Returns how many ephemeral ports the host has, or 0 if it does not say. */
static unsigned ephemeral_range(unsigned *first)
{
    struct util_lines lines;
    char *rest;

    util_lines_open(&lines, "/proc/sys/net/ipv4/ip_local_port_range");
    const char *text = util_lines_next(&lines) ?: "";
    util_close(&lines.fd);
    *first = (unsigned)strtoul(text, &rest, 10);
    return *first ? (unsigned)strtoul(rest, NULL, 10) - *first + 1 : 0;
}

/*
 * bind passes over a port in TIME_WAIT, which TCP's own connect would use again. SO_REUSEADDR gets
 * past that, and past no id, since those do not have it. A port that is free though bind did not
 * offer it is reserved, and is left alone.
 */
static int hold_after_time_wait(struct cm_port *port)
{
    struct cm *cm = port->cm;
    struct engine_lock entered = engine_suspend(cm->engine);
    unsigned first, count = ephemeral_range(&first);
    int error = -EADDRINUSE;

    if (!cm->next_ephemeral)
        cm->next_ephemeral = (uint16_t)util_random();
    util_set_option(port->fd, SOL_SOCKET, SO_REUSEADDR, 1);
    for (unsigned tries = 0; tries < count && error == -EADDRINUSE; tries++) {
        port->number = (uint16_t)(first + cm->next_ephemeral++ % count);
        if (!cm_ports_numbered(port->cm, port->number) && cm_port_try(port))
            error = bind_holder(port->fd, port);
    }
    util_set_option(port->fd, SOL_SOCKET, SO_REUSEADDR, 0);
    if (error)
        port->number = 0;
    engine_resume(cm->engine, entered);
    return error;
}

static int hold_ephemeral(struct cm_port *port)
{
    int error = bind_holder(port->fd, port);

    if (error == -EADDRINUSE && port->type == SOCK_STREAM)
        return hold_after_time_wait(port);
    if (error)
        return error;
    util_local_endpoint(port->fd, &(struct in6_addr){0}, &port->number);
    if (!port->cm->handshake->over_tcp)
        return 0;
    /* A socket keeps its port past the end of its connection only if it asked for that number. */
    util_close(&port->fd);
    port->fd = open_holder(port);
    return port->fd < 0 ? port->fd : bind_holder(port->fd, port);
}

int cm_port_hold_unified(struct cm_port *port)
{
    for (unsigned tries = 1;; tries++) {
        port->fd = open_holder(port);
        if (port->fd < 0)
            return port->fd;
        if (port->chosen)
            return hold_numbered(port);
        int error = hold_ephemeral(port);
        if (error != -EADDRINUSE || !port->number || tries == EPHEMERAL_TRIES)
            return error;
        util_close(&port->fd);
        port->number = 0;
    }
}
