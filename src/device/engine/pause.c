#include "device/engine/pause.h"

#include "common/util/sys.h"

#define ACCEPT_BACK_OFF (100 * UTIL_MS)

void engine_sleep(struct engine *engine, uint64_t duration)
{
    struct engine_lock entry = engine_suspend(engine);

    util_sleep(duration);
    engine_resume(engine, entry);
    engine_now(engine);
}

static void listen_again(struct engine_timer *timer)
{
    struct engine_listener *listener = UTIL_CONTAINER(timer, struct engine_listener, retry);

    if (engine_watch(listener->engine, &listener->watch, EPOLLIN))
        engine_timer_set(listener->engine, timer, listener->engine->time + ACCEPT_BACK_OFF);
}

void engine_listener_back_off(struct engine *engine, struct engine_listener *listener)
{
    listener->engine = engine;
    listener->retry.expired = listen_again;
    engine_unwatch(engine, &listener->watch);
    engine_timer_set(engine, &listener->retry, engine_now(engine) + ACCEPT_BACK_OFF);
}

void engine_listener_stop(struct engine *engine, struct engine_listener *listener)
{
    engine_timer_cancel(engine, &listener->retry);
    engine_unwatch(engine, &listener->watch);
}
