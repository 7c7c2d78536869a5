#include "common/util/endpoint.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>

#include "common/util/sys.h"
#include "common/util/text.h"

struct in6_addr util_address_of(const struct sockaddr *socket_address, uint16_t *port)
{
    const struct sockaddr_in *four = (const struct sockaddr_in *)socket_address;

    /* The port stands at the same place in both families. */
    if (port)
        *port = ntohs(four->sin_port);
    if (socket_address->sa_family == AF_INET)
        return util_address_from_ipv4(&four->sin_addr);
    return ((const struct sockaddr_in6 *)socket_address)->sin6_addr;
}

socklen_t util_socket_address(struct sockaddr_storage *out, const struct in6_addr *address,
                              uint16_t port)
{
    struct sockaddr_in four = {.sin_family = AF_INET, .sin_port = htons(port)};
    struct sockaddr_in6 six = {
        .sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_addr = *address};

    memset(out, 0, sizeof(*out));
    if (!util_address_is_ipv4(address)) {
        memcpy(out, &six, sizeof(six));
        return sizeof(six);
    }
    memcpy(&four.sin_addr, &address->s6_addr[12], sizeof(four.sin_addr));
    memcpy(out, &four, sizeof(four));
    return sizeof(four);
}

int util_bind(int fd, const struct in6_addr *address, uint16_t port)
{
    struct sockaddr_storage name;
    socklen_t length = util_socket_address(&name, address, port);

    return (int)util_syscall(SYS_bind, fd, (long)&name, length, 0, 0);
}

static int endpoint_by(long call, int fd, struct in6_addr *address, uint16_t *port)
{
    struct sockaddr_storage name = {0};
    int error = (int)util_syscall(call, fd, (long)&name, (long)&(socklen_t){sizeof(name)}, 0, 0);

    *address = util_address_of((struct sockaddr *)&name, port);
    return error ?: name.ss_family == AF_INET || name.ss_family == AF_INET6 ? 0 : -EAFNOSUPPORT;
}

int util_local_endpoint(int fd, struct in6_addr *address, uint16_t *port)
{
    return endpoint_by(SYS_getsockname, fd, address, port);
}

int util_peer_endpoint(int fd, struct in6_addr *address, uint16_t *port)
{
    return endpoint_by(SYS_getpeername, fd, address, port);
}

bool util_address_parse(const char *text, struct in6_addr *address)
{
    struct in_addr ipv4;

    if (inet_pton(AF_INET, text, &ipv4) != 1)
        return inet_pton(AF_INET6, text, address) == 1;
    *address = util_address_from_ipv4(&ipv4);
    return true;
}

struct util_endpoint_text util_address_text(const struct in6_addr *address)
{
    struct util_endpoint_text out;

    if (util_address_is_ipv4(address))
        inet_ntop(AF_INET, &address->s6_addr[12], out.text, sizeof(out.text));
    else
        inet_ntop(AF_INET6, address, out.text, sizeof(out.text));
    return out;
}

struct util_endpoint_text util_endpoint_text(const struct in6_addr *address, uint16_t port)
{
    struct util_endpoint_text out;

    snprintf(out.text, sizeof(out.text), util_address_is_ipv4(address) ? "%.45s:%u" : "[%.45s]:%u",
             util_address_text(address).text, port);
    return out;
}

/* Points *name at the host, inside `copy`. Leaves *port alone if the text has none. */
static const char *split(const char *text, char copy[NI_MAXHOST], const char **name, uint64_t *port)
{
    char *host = copy, *colon;

    if (snprintf(copy, NI_MAXHOST, "%s", text + strspn(text, " \t")) >= NI_MAXHOST)
        return "it is too long";
    for (size_t end = strlen(copy); end && strchr(" \t\r\n", copy[end - 1]); end--)
        copy[end - 1] = '\0';
    if (copy[0] == '[') {
        char *bracket = strchr(++host, ']');
        if (!bracket || (bracket[1] && bracket[1] != ':'))
            return "an IPv6 address is written [ADDRESS] or [ADDRESS]:PORT";
        *bracket = '\0';
        colon = bracket[1] ? bracket + 1 : NULL;
    } else {
        colon = strchr(copy, ':') == strrchr(copy, ':') ? strchr(copy, ':') : NULL;
    }
    if (colon) {
        *colon = '\0';
        if (!util_text_number(colon + 1, UINT16_MAX, port))
            return "the port is not a number from 0 to 65535";
    }
    *name = host;
    return NULL;
}

const char *util_endpoint_check(const char *text)
{
    char copy[NI_MAXHOST];
    const char *host;
    uint64_t port;

    return split(text, copy, &host, &port);
}

const char *util_endpoint_parse(const char *text, const char *default_host, uint16_t default_port,
                                struct sockaddr_storage *out)
{
    char copy[NI_MAXHOST];
    uint64_t port = default_port;
    const char *host, *problem = split(text, copy, &host, &port);

    if (problem)
        return problem;
    if (!*host && !default_host)
        return "it names no host";

    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
    int error = getaddrinfo(*host ? host : default_host, NULL, &hints, &found);
    if (error)
        return gai_strerror(error);
    memset(out, 0, sizeof(*out));
    memcpy(out, found->ai_addr, found->ai_addrlen);
    ((struct sockaddr_in *)out)->sin_port = htons((uint16_t)port);
    freeaddrinfo(found);
    return NULL;
}
