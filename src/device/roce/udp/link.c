/* The UDP link's table, and its life. */
#include "common/util/sys.h"
#include "device/broker/client.h"
#include "device/roce/udp/udp.h"

enum {
    ROUNDS_PER_SOCKET = 512, /* enough to read a full one */
};

static int32_t room(struct roce_channel *channel)
{
    struct udp_peer *own = UTIL_CONTAINER(channel, struct udp_peer, channel);

    roce_packets_flush_if_large(&own->udp->stage);
    for (int i = 0; !util_list_empty(&own->udp->backlogged) && i < UDP_PORTS_PER_PEER; i++)
        if (own->sources[i] && own->sources[i]->backlog_bytes)
            return ROCE_NO_ROOM;
    return PACKET_MAX_BURST;
}

static bool may_send_to(struct udp_peer *own)
{
    struct roce_peer *peer = own->peer;
    int error = broker_check_destination(peer->roce->device->broker, peer->roce->engine,
                                         &own->holder, &peer->address, peer->local);

    if (UTIL_LIKELY(!error)) {
        peer->obstacle = NULL;
        return true;
    }
    if (error != -EACCES)
        peer->obstacle = "this process cannot read in /proc who holds UDP port 4791 there, for "
                         "want of /proc, or of both descriptors and processes";
    util_explain("sent nothing to %s: %s", util_address_text(&peer->address).text,
                 peer->obstacle ?: "another user may hold UDP port 4791 there");
    return false;
}

static UTIL_OUT_OF_LINE bool send_burst(struct roce_channel *channel,
                                        const struct roce_burst *burst)
{
    struct udp_peer *own = UTIL_CONTAINER(channel, struct udp_peer, channel);
    struct udp_source *source =
        may_send_to(own) ? roce_udp_source_for(own, &burst->path->source, burst->flow) : NULL;

    return roce_packets_send(&own->udp->stage, source ? &source->packets : NULL, burst);
}

/* A full socket has a timer of its own, so nothing awaits room. */
static const struct roce_link table = {
    .shown_as = COUNTERS_LINK_UDP,
    .needs_window = true,
    .ack_last = true, /* only the last packet of a batch may be shorter */

    .room = room,
    .send = send_burst,
};

void roce_udp_add_peer(struct udp_link *udp, struct udp_peer *own, struct roce_peer *peer)
{
    *own = (struct udp_peer){.channel = {&table}, .udp = udp, .peer = peer};
    util_list_append(&udp->peers, &own->node);
}

void roce_udp_drop_peer(struct udp_peer *own)
{
    util_list_remove(&own->node);
}

static void send_batches(struct packet_stage *stage, const struct packet_batch *batch,
                         uint32_t count)
{
    struct udp_link *udp = UTIL_CONTAINER(stage, struct udp_link, stage);

    for (const struct packet_batch *end = batch + count; batch < end;) {
        uint32_t sent = roce_udp_source_of(batch)->backlog_bytes
                            ? 0
                            : roce_udp_send(udp, batch, (uint32_t)(end - batch));

        if (!sent)
            roce_udp_backlog_add(udp, batch);
        batch += UTIL_MAX(sent, 1);
    }
}

static bool on_readable(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    return roce_udp_receive(UTIL_CONTAINER(watch, struct udp_link, watch), watch->fd,
                            roce_packets_deliver);
}

void roce_udp_catch_up(struct udp_link *udp)
{
    for (int round = 0; round < ROUNDS_PER_SOCKET && udp->watch.fd >= 0; round++)
        if (!on_readable(&udp->watch, EPOLLIN))
            break;
    if (udp->stage.doubt_count)
        roce_packets_receive_done(&udp->stage);
}

/* LeakSanitizer's, in a program that has it. */
void __lsan_register_root_region(const void *start, size_t size) /* NOLINT(*-reserved-*,cert-*) */
    __attribute__((weak, visibility("default")));

void roce_udp_init(struct udp_link *udp, struct roce_device *roce, bool unbatched)
{
    /*
     * For the sake of our buffers the network's state, from `roce` on, has a mapping of its own.
     * LeakSanitizer looks for pointers in such memory only if it is told to.
     */
    if (__lsan_register_root_region)
        __lsan_register_root_region(roce, (uintptr_t)udp->buffers - (uintptr_t)roce);
    udp->roce = roce;
    udp->unbatched = unbatched;
    udp->watch = (struct engine_watch){.ready = on_readable, .fd = -1, .data = true};
    util_list_init(&udp->peers);
    util_list_init(&udp->groups);
    roce_udp_backlog_init(udp);
    roce_packets_init(&udp->stage, roce, send_batches);
}

void roce_udp_open(struct udp_link *udp, int fd)
{
    roce_udp_set_last_resort(udp, fd);
    /* The kernel frees what was read a quarter at a time, and counts its own overhead too. */
    if (fd >= 0)
        udp->roce->local_capacity = (uint32_t)util_get_option(fd, SOL_SOCKET, SO_RCVBUF) / 3 * 2;
}

int roce_udp_listen(struct udp_link *udp, int fd)
{
    udp->watch.fd = fd;
    if (fd < 0)
        return 0;
    roce_udp_prepare_receiver(udp, fd);
    return engine_watch(udp->roce->engine, &udp->watch, EPOLLIN);
}

void roce_udp_close(struct udp_link *udp)
{
    engine_unwatch(udp->roce->engine, &udp->watch);
    udp->watch.fd = -1;
    udp->unread = 0;
    udp->behind = NULL;
    roce_udp_set_last_resort(udp, -1);
    if (!udp->stage.held_bytes && util_list_empty(&udp->backlogged))
        roce_udp_sources_close(udp);
}

void roce_udp_forget(struct udp_link *udp)
{
    roce_udp_groups_forget(udp);
    roce_packets_forget(&udp->stage);
    roce_udp_backlog_forget(udp);
    roce_udp_close(udp);
    util_list_init(&udp->peers);
}
