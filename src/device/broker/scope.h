/* Which broker a device joins. A scope is as in protocol.h. The calls leave errno alone. */
#pragma once

#include <netinet/in.h>

#include "common/util/base.h"

/* Whether a socket holds port 4791 on exactly this scope, or may. */
bool broker_scope_is_bound(const struct in6_addr *scope);

/*
 * The scope for a device with this main address, or with all the host's if that is NULL. It is that
 * of our broker which gets the address's packets already. Failing that it is the host, unless the
 * device is `confined` or another user has the port on some other address.
 */
const struct in6_addr *broker_choose_scope(const struct in6_addr *address, bool confined);
