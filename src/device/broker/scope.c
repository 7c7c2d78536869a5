#include "device/broker/scope.h"

#include <errno.h>
#include <stdlib.h>

#include "common/util/endpoint.h"
#include "device/broker/holder.h"
#include "device/broker/protocol.h"

/* Where port 4791 is bound. What cannot be found out counts as another user's, everywhere. */
struct bound {
    bool on_host, on_address, by_others;
};

static struct bound find_bound(const struct in6_addr *address)
{
    int saved = errno;
    struct broker_holders *holders = calloc(1, sizeof(*holders));
    bool unknown = !holders || broker_holders_read(holders);
    struct bound bound = {unknown, unknown, unknown};

    for (unsigned i = 0; !unknown && i < holders->count; i++) {
        const struct in6_addr *at = &holders->bindings[i].address;

        bound.on_host |= util_address_is_ipv4(at) ? !at->s6_addr32[3] : IN6_IS_ADDR_UNSPECIFIED(at);
        bound.on_address |= address && util_address_equal(at, address);
        bound.by_others |= holders->bindings[i].other_uid;
    }
    free(holders);
    errno = saved;
    return bound;
}

bool broker_scope_is_bound(const struct in6_addr *scope)
{
    struct bound bound = find_bound(scope);

    return scope ? bound.on_address : bound.on_host;
}

/* Whether our own user's broker for the whole host has a client, and so is not about to leave. */
static bool host_broker_is_busy(void)
{
    struct broker_survey survey = broker_survey(NULL);

    for (unsigned prefix = 1; survey.own && prefix < BROKER_SOCKETS; prefix++) {
        struct util_unix_name name = broker_prefix_name(survey.label, NULL, (uint8_t)prefix);

        if (util_unix_name_is_held(&name))
            return true;
    }
    return false;
}

const struct in6_addr *broker_choose_scope(const struct in6_addr *address, bool confined)
{
    if (!address || broker_survey(address).own)
        return address;
    struct bound bound = find_bound(address);

    if (confined)
        return bound.on_host && !bound.by_others && host_broker_is_busy() ? NULL : address;
    return bound.by_others && !bound.on_host && !bound.on_address ? address : NULL;
}
