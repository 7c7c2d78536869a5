/* The socket through which `verbena inject` reaches this process: see fault/message.h. */
#include <inttypes.h>
#include <stdlib.h>

#include "common/host/user.h"
#include "common/util/random.h"
#include "common/util/sys.h"
#include "common/util/unix.h"
#include "device/preload/faults.h"

struct caller {
    struct util_list node;
    struct engine_watch watch;
    struct fault_request request;
};

static void drop(struct caller *caller)
{
    engine_unwatch(verbs_devices->engine, &caller->watch);
    util_close(&caller->watch.fd);
    util_list_remove(&caller->node);
    free(caller);
}

static bool on_request(struct engine_watch *watch, uint32_t events)
{
    struct caller *caller = UTIL_CONTAINER(watch, struct caller, watch);
    long size =
        util_recv(watch->fd, &caller->request, sizeof(caller->request), MSG_DONTWAIT | MSG_TRUNC);

    if (size == -EAGAIN)
        return false;
    /* A caller that has given up on a stopped process has told its user that nothing changed. */
    if (size > 0 && !(events & EPOLLHUP)) {
        struct fault_reply reply = preload_inject(&caller->request, (size_t)size);

        util_send(watch->fd, &reply, sizeof(reply), MSG_DONTWAIT | MSG_NOSIGNAL);
    }
    drop(caller);
    return true;
}

static bool on_connection(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    struct preload_control *control = UTIL_CONTAINER(watch, struct preload_control, listener.watch);
    struct engine *engine = verbs_devices->engine;
    int fd = util_accept(watch->fd);
    struct caller *caller = fd >= 0 && host_peer_is_trusted(fd) ? malloc(sizeof(*caller)) : NULL;

    if (fd < 0 && fd != -EAGAIN)
        engine_listener_back_off(engine, &control->listener);
    if (!caller) {
        util_close(&fd);
        return false;
    }
    caller->watch = (struct engine_watch){.ready = on_request, .fd = fd};
    util_list_append(&control->callers, &caller->node);
    if (engine_watch(engine, &caller->watch, EPOLLIN))
        drop(caller);
    return false;
}

void preload_control_open(struct preload_control *control)
{
    if (control->open)
        return;
    struct util_unix_name name = util_unix_name(FAULT_SOCKET_PREFIX "%016" PRIx64, util_random());
    int fd = util_unix_bind(SOCK_SEQPACKET, &name);

    *control = (struct preload_control){.listener.watch = {.ready = on_connection, .fd = fd}};
    util_list_init(&control->callers);
    control->open = fd >= 0 && !util_syscall(SYS_listen, fd, SOMAXCONN, 0, 0, 0) &&
                    !engine_watch(verbs_devices->engine, &control->listener.watch, EPOLLIN);
    if (!control->open)
        util_close(&control->listener.watch.fd);
}

void preload_control_forget(struct preload_control *control)
{
    if (!control->open)
        return;
    util_list_for_each (caller, &control->callers, struct caller, node)
        drop(caller);
    util_close(&control->listener.watch.fd);
    control->open = false;
}
