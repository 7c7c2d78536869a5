/* Which of a source's capture points saw an event. */
#include <stdio.h>

#include "inspect/decode/event.h"

uint64_t inspect_event_tap_key(const struct inspect_event *event)
{
    const struct wire_tap *tap = event->tap;
    uint64_t key = 0;

    if (event->interface || tap->ifindex)
        key = util_mix(1, (uint64_t)event->interface << 32 | tap->ifindex);
    if (tap->mirror)
        key = util_mix(util_mix(key ^ inspect_hosts_key(&tap->sender, &tap->sender),
                                (uint64_t)tap->session << 32 | tap->port),
                       tap->mirror << 8 | tap->mirror_direction);
    return key;
}

struct inspect_tap_text inspect_event_tap_text(const struct inspect_event *event)
{
    static const char *const directions[] = {"", " ingress", " egress"};
    const struct wire_tap *tap = event->tap;
    struct inspect_tap_text out = {0};
    char *at = out.text;

    if (event->interface_name)
        at += sprintf(at, "%.63s", event->interface_name);
    else if (event->interface)
        at += sprintf(at, "interface %u", event->interface);
    if (tap->ifindex)
        at += sprintf(at, "%sifindex %u", at > out.text ? " " : "", tap->ifindex);
    if (!tap->mirror)
        return out;
    at += sprintf(at, "%s%s from %s", at > out.text ? " " : "", verbena_tunnel_name(tap->mirror),
                  inspect_host_text(&tap->sender).text);
    if (tap->session)
        at += sprintf(at, " session %u", tap->session);
    if (tap->port)
        at += sprintf(at, " port %u", tap->port);
    sprintf(at, "%s", directions[tap->mirror_direction]);
    return out;
}
