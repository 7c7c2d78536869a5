/* Waits that leave the engine free to run. All need the lock. */
#pragma once

#include "device/engine/engine.h"

/* Lets go of the lock for this long. It is no cancellation point. */
void engine_sleep(struct engine *engine, uint64_t duration);

/* A listening socket. A zeroed one with `watch` filled in is ready for engine_watch. */
struct engine_listener {
    struct engine_watch watch;
    struct engine_timer retry; /* the engine's */
    struct engine *engine;     /* the engine's */
};

/* accept has failed for want of descriptors or memory, so the socket stays ready: waits 0.1 s. */
void engine_listener_back_off(struct engine *engine, struct engine_listener *listener);

/* Stops watching. Call it before closing the descriptor. */
void engine_listener_stop(struct engine *engine, struct engine_listener *listener);
