/* A port follows its interface: its carrier, its addresses and its MTU. */
#include "common/util/sys.h"
#include "device/verbs/internal.h"

static void raise_on_port(struct verbs_device *device, enum ibv_event_type type)
{
    struct ibv_async_event event = {.element.port_num = VERBS_PORT, .event_type = type};

    util_list_for_each (ucontext, &device->contexts, struct verbs_ucontext, node)
        verbs_raise(&ucontext->ibv.context, NULL, event);
}

static void update_state(struct verbs_device *device)
{
    bool up = !device->link.disabled && !device->link.no_carrier;

    device->port_active = up || (device->link.keeps_local && !device->link.disabled);
    if (device->transport->reconsider)
        device->transport->reconsider(device);
    bool changed = up != device->link.up;

    device->link.up = up;
    verbs_publish_port(device);
    if (!changed)
        return;
    counters_set_port_down(&device->counters, !up);
    raise_on_port(device, up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
}

void verbs_set_port_active(struct verbs_device *device, bool active)
{
    device->link.disabled = !active;
    update_state(device);
}

static void follow(struct verbs_device *device)
{
    const struct host_address *main = verbs_main_address(device);
    bool no_carrier = !host_list_has_link(device->addresses);
    unsigned changes = host_list_changes(device->addresses);

    if (no_carrier != device->link.no_carrier) {
        util_explain("%s: the interface %s %s", device->ibv.name, main->interface,
                     no_carrier ? "is down or has no carrier" : "is up");
        device->link.no_carrier = no_carrier;
        update_state(device);
    }
    /* No event is owed for what happened before the first look. */
    if (device->link.changes && changes != device->link.changes)
        raise_on_port(device, IBV_EVENT_GID_CHANGE);
    device->link.changes = changes;
    verbs_publish_port(device);
    if (device->shown)
        counters_set_address(&device->counters, &main->address, verbs_port_mtu(device));
}

static void follow_all(void)
{
    for (struct verbs_device *device = verbs_devices; device; device = device->next)
        if (!device->gids)
            follow(device);
}

static void on_failover(unsigned ifindex, void *context)
{
    struct verbs_links *links = context;

    if (links->failed_over)
        links->failed_over(links->context, ifindex);
}

static bool on_changes(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    if (host_changes_read(watch->fd, on_failover, UTIL_CONTAINER(watch, struct verbs_links, watch)))
        follow_all();
    return false;
}

static void on_fork(struct engine_hooks *hooks)
{
    struct verbs_links *links = UTIL_CONTAINER(hooks, struct verbs_links, hooks);

    if (links->open)
        util_close(&links->watch.fd);
    links->open = false;
}

/* Where a sandbox denies netlink, a port changes only when it is queried. */
void verbs_watch_links(struct verbs_device *device)
{
    struct verbs_links *links = &verbs_devices->links;

    if (links->open || device->gids || device->engine->simulated)
        return;
    links->watch = (struct engine_watch){.ready = on_changes, .fd = host_changes_open()};
    links->hooks.forked = on_fork;
    engine_add_hooks(device->engine, &links->hooks);
    links->open = links->watch.fd >= 0 && !engine_watch(device->engine, &links->watch, EPOLLIN);
    if (!links->open)
        util_close(&links->watch.fd);
    host_rescan();
    follow_all();
}

void verbs_refresh_port(struct verbs_device *device)
{
    struct verbs_links *links = &verbs_devices->links;

    if (device->gids || device->engine->simulated)
        return;
    ENGINE_HOLD(device->engine);
    if (links->open) {
        on_changes(&links->watch, EPOLLIN);
    } else {
        host_rescan();
        follow_all();
    }
}
