/* A device's side of the broker. Unless it says otherwise, a function needs every lock. */
#pragma once

#include <netinet/in.h>

#include "common/util/base.h"
#include "device/broker/acks.h"
#include "device/broker/holder.h"
#include "device/broker/packet.h"
#include "device/verbs/device.h"

/* Sets device->broker, and opens nothing. `confined` is as for broker_choose_scope. */
int broker_attach(struct verbs_device *device, bool confined);

/* What the broker gives a device. The descriptors are non-blocking and stay the client's. */
struct broker_lease {
    const struct in6_addr *scope;
    uint64_t label; /* of the user's names: see protocol.h */
    uint8_t prefix; /* the top byte of the process's QP numbers, from 1 */
    /*
     * A dual-stack UDP socket on port 4791 that gets the packets for those QPs, empty, with its
     * receive buffer sized, and with UDP_NO_CHECK6_RX set. It is -1 if the port could not be had.
     */
    int udp_fd;
    /* More of them, or -1, by the index of a further engine; and the engine of each lane. */
    int further_fds[ENGINE_MAX];
    uint8_t steered[VERBS_LANES];
    /* The abstract SOCK_SEQPACKET socket that holds the prefix: bound, and not listening. */
    int prefix_fd;
    /* The final ACKs and their file; or NULL and -1. */
    struct broker_acks *acks;
    int acks_fd;
};

/*
 * Takes one more hold on the process's lease; the first starts a broker if there is none. If port
 * 4791 is taken it says so, once, with the remedy. Then it fails with -EADDRINUSE if `needs_udp`,
 * and otherwise gives a lease that is good within the host. A child after fork holds nothing.
 *
 * The first hold lets go of the lock while it waits for the broker, so take it before changing
 * anything that another thread may see.
 */
int broker_hold(struct broker_client *client, bool needs_udp, const struct broker_lease **lease);
void broker_release(struct broker_client *client);
bool broker_is_held(const struct broker_client *client);

/*
 * Asks that the packets for these lanes reach the socket of the engine with that index. They may do
 * so at any time from now on, and surely do once `done` is called, unless the lease then has no
 * such socket. Returns false, and does nothing, while an earlier request is not done.
 */
bool broker_steer(struct broker_client *client, uint64_t lanes, unsigned engine,
                  void (*done)(void *context, unsigned engine), void *context);

/*
 * Connects, without blocking, to the prefix socket of the process that would get packets sent to
 * this local address and prefix. Returns a non-blocking descriptor, or a negative errno if there is
 * no such process, it does not listen, or it is another user's. One engine's lock will do.
 */
int broker_connect_prefix(struct broker_client *client, const struct in6_addr *address,
                          uint8_t prefix);

/* Accepts the next such connection from our own user. Returns it, non-blocking, or -errno. */
int broker_accept_prefix(struct broker_client *client);

/*
 * Whether packets may go to port 4791 of this address, as broker_holder_check tells it. A process
 * whose lease has no UDP socket sends none at all, since whoever holds the port might get them.
 * The lock of `engine` will do.
 */
int broker_check_destination(struct broker_client *client, struct engine *engine,
                             struct broker_holder *holder, const struct in6_addr *address,
                             bool local);

/* Taps: a sniffer's way into the other processes of its user and host. */

/*
 * While the process holds a lease, the broker passes `fd` to every process that holds one, now or
 * later, this one included. The descriptor stays the caller's and must stay open until the offer is
 * withdrawn with -1. A process has one offer at a time. Returns 0 or a negative errno.
 */
int broker_offer_tap(struct broker_client *client, int fd);

/*
 * Names the function that gets each tap, and owns the descriptor from then on. Taps already on
 * offer arrive inside the first broker_hold. The same socket may arrive again (compare inodes), and
 * no word comes of its end: a send on it then fails.
 */
void broker_on_tap(struct broker_client *client, void (*arrived)(int fd));

/* The connection manager's part. All but the first call need a hold. */

struct broker_receiver {
    /* A CM message for one of the process's listeners or communication IDs. Its ICRC is good. */
    void (*packet)(struct broker_receiver *receiver, const struct broker_packet *packet);
    /* The broker died and has a successor. Processes that died with it have sent no disconnects. */
    void (*replaced)(struct broker_receiver *receiver);
};

void broker_set_receiver(struct broker_client *client, struct broker_receiver *receiver);

/* Returns a socket that keeps requests for the service from being rejected, or -errno. No hold. */
int broker_mark_bound(struct broker_client *client, uint64_t service_id);

/* Has requests for the service sent here, until broker_unlisten. Returns 0 or -ENOMEM. */
int broker_listen(struct broker_client *client, uint32_t key, const struct broker_service *service);
void broker_unlisten(struct broker_client *client, uint32_t key);

/*
 * Leaves a REJ or a DREQ for the broker to send if the process ends. It replaces the exit message
 * with the same key. Until it is cancelled, repeats of the REQ of its connection come here too.
 */
void broker_send_on_exit(struct broker_client *client, uint32_t key,
                         const struct broker_packet *packet);
void broker_cancel_on_exit(struct broker_client *client, uint32_t key);

/* Has the broker route a message as if it had arrived: for a lease that has no UDP socket. */
void broker_route(struct broker_client *client, const struct broker_packet *packet);

/* Whether packets to the address reach our own broker, and no process holds the prefix there. */
bool broker_prefix_is_vacant(struct broker_client *client, const struct in6_addr *address,
                             uint8_t prefix);
