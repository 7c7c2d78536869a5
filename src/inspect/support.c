#include "inspect/support.h"

#include <arpa/inet.h>
#include <stdarg.h>
#include <stdio.h>
#include <verbena/wire/route.h>

/* Both lie in 0100::/64, the prefix of addresses that are to be discarded. */
static const struct in6_addr lid_prefix = {.s6_addr = {1, [9] = 1}};
static const struct in6_addr mac_prefix = {.s6_addr = {1, [9] = 2}};
#define PREFIX_SIZE 10

bool inspect_fail(struct inspect_problem *problem, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(problem->text, sizeof(problem->text), format, arguments);
    va_end(arguments);
    return false;
}

struct in6_addr inspect_host_of_lid(uint16_t lid)
{
    struct in6_addr host = lid_prefix;

    host.s6_addr16[7] = htons(lid);
    return host;
}

struct in6_addr inspect_host_of_mac(const uint8_t *mac)
{
    struct in6_addr host = mac_prefix;

    if (mac)
        memcpy(&host.s6_addr[PREFIX_SIZE], mac, 6);
    return host;
}

struct inspect_host_text inspect_host_text(const struct in6_addr *host)
{
    const uint8_t *mac = &host->s6_addr[PREFIX_SIZE];
    struct inspect_host_text out = {0};

    if (!memcmp(host, &lid_prefix, PREFIX_SIZE))
        snprintf(out.text, sizeof(out.text), "lid:%u", ntohs(host->s6_addr16[7]));
    else if (!memcmp(host, &mac_prefix, PREFIX_SIZE))
        snprintf(out.text, sizeof(out.text), "%02x:%02x:%02x:%02x:%02x:%02x", mac[0], mac[1],
                 mac[2], mac[3], mac[4], mac[5]);
    else
        verbena_address_format(out.text, host);
    return out;
}
