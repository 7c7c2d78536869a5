/*
 * Getting arrivals to the engine of their QP. Nothing is steered in advance. An engine that meets a
 * stray stops reading that source, all that has arrived is taken with every lock, and then the
 * ring's writer or the broker is told where the lanes are. So steering that is late, stale or
 * refused costs only speed.
 */
#include "device/roce/network.h"

void roce_catch_up(struct roce_device *root)
{
    root->catching_up = true;
    roce_for_each (roce, root) {
        engine_now(roce->engine);
        engine_timer_cancel(roce->engine, &roce->strays);
    }
    roce_for_each (roce, root)
        roce_udp_catch_up(&network_of(roce)->udp);
    roce_rings_catch_up(&network_of(root)->rings);
    root->catching_up = false;
    roce_for_each (roce, root)
        util_list_for_each (peer, &roce->peers, struct roce_peer, node)
            if (roce_barrier_found_gone(&network_peer_of(peer)->barrier))
                roce_handovers_take_from(&network_of(root)->handovers, peer->prefix);
    roce_for_each (roce, root) {
        engine_run_idle_tasks(roce->engine);
        roce_receive_done(roce);
    }
}

static void steer(struct roce_device *root);

static void on_steered(void *context, unsigned engine)
{
    struct roce_device *root = context;
    struct udp_link *udp = &network_of(roce_on_engine(root, engine))->udp;
    int fd = network_of(root)->lease->further_fds[engine];

    if (!root->open)
        return;
    if (engine && udp->watch.fd < 0 && (fd < 0 || roce_udp_listen(udp, fd)))
        network_of(root)->lacks_sockets = true;
    roce_catch_up(root);
    udp->behind = NULL;
    verbs_lanes_reconsider(root->device);
    steer(root);
}

/*
 * Has the broker move lanes from one socket to another. Until it answers, the second is read only
 * behind the first, which keeps each QP's packets in order; so there is one such move at a time.
 * An engine asks for its socket with no lanes, since one that fails to arrive must get no packets.
 */
static void steer(struct roce_device *root)
{
    const struct broker_lease *lease = network_of(root)->lease;

    roce_for_each (to, root) {
        roce_for_each (from, root) {
            uint64_t lanes = 0;

            verbs_for_each_lane (lane, from == to ? 0 : ~to->foreign_lanes)
                lanes |= (uint64_t)(lease->steered[lane] == from->engine->index) << lane;
            if (!lanes)
                continue;
            if (to != root && lease->further_fds[to->engine->index] < 0)
                lanes = 0;
            if (broker_steer(root->device->broker, lanes, to->engine->index, on_steered, root))
                network_of(to)->udp.behind = &network_of(from)->udp;
            return;
        }
    }
}

void roce_take_strays(struct roce_device *root)
{
    bool by_udp = false;

    roce_for_each (roce, root)
        by_udp |= network_of(roce)->udp.unread != 0;
    roce_catch_up(root);
    if (!by_udp)
        return;
    /* An interface merges the packets of one source port, so no filter can keep such lanes apart.
     */
    roce_for_each (roce, root) {
        verbs_lanes_tie(root->device, network_of(roce)->udp.mixed_lanes);
        network_of(roce)->udp.mixed_lanes = 0;
    }
    steer(root);
}
