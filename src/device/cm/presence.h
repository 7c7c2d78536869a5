/*
 * Tells a peer on this host that is stopped or starved from one that chooses not to answer, so that
 * a handshake does not time out where the peer's kernel would have answered. A presence is a Unix
 * listener with room for one connection, which its device accepts and closes. So a probe that finds
 * it full shows that the device has not run since an earlier probe.
 */
#pragma once

#include "device/cm/handshake.h"
#include "device/engine/engine.h"

/* A zeroed one is hidden. */
struct cm_presence {
    struct engine_watch watch;
    struct engine *engine;
    uint64_t key;
};

/* The key of a listener. One below 256 is the prefix of a process's communication IDs. */
static inline uint64_t cm_presence_key(enum cm_space space, uint16_t port)
{
    return (uint64_t)space << 16 | port;
}

/* `address` may be NULL or a wildcard, for all. If it fails, peers time out as remote ones do. */
void cm_presence_show(struct engine *engine, struct cm_presence *presence,
                      const struct in6_addr *address, uint64_t key);
void cm_presence_hide(struct cm_presence *presence);

/* Whether such a peer is on this host, alive, and has not run since the last call. */
bool cm_presence_is_stalled(const struct in6_addr *address, uint64_t key);
