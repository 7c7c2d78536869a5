/*
 * What a broker and its clients say to each other over a SOCK_SEQPACKET connection, and the
 * abstract sockets by which they find each other. A scope is the --address that a broker serves, or
 * NULL for the whole host. Errors are negative errnos, and errno is left alone.
 */
#pragma once

#include "common/util/unix.h"
#include "device/broker/packet.h"

enum {
    BROKER_VERSION = 3,
    BROKER_SOCKETS = UTIL_MAX_FILES, /* one message parks them all. Socket 0 takes QP 1. */
    BROKER_LOCK_FD = 3,              /* a new broker finds its listening socket here */
};

enum broker_type {
    /* From a client. */
    BROKER_HELLO,  /* key: its prefix. It wants a lease. */
    BROKER_REJOIN, /* the same from one that has a lease, with the parked sockets if it has them */
    BROKER_READY,  /* it has repeated its listeners and exit messages */
    BROKER_LISTEN, /* key, service */
    BROKER_UNLISTEN,
    BROKER_ON_EXIT, /* key, packet: to be sent if the client goes */
    BROKER_CANCEL,
    BROKER_ACKS, /* with the file of its final ACKs */
    /* From the broker. key: 0 with the UDP socket and the parked ones, or why there are none. */
    BROKER_WELCOME,
    BROKER_FULL, /* instead. key: its limit on open files */
    /* Either way. */
    BROKER_PACKET,
    BROKER_TAP, /* with the descriptor; without, the offer is withdrawn */
    /*
     * key, lanes: the packets for those lanes are to reach the socket of the client's engine with
     * that index. The answer is the same message, with the socket unless it is engine 0's or there
     * is none to be had.
     */
    BROKER_STEER,
};

struct broker_message {
    uint32_t version; /* first in every version */
    uint32_t type;
    uint32_t key;
    uint64_t lanes; /* a bit for each value of the six bits that follow a QP number's prefix */
    struct broker_service service;
    struct broker_packet packet;
};

/* The descriptors beside a message; -1 for none. */
struct broker_files {
    int fd[2];
};
#define BROKER_NO_FILES ((struct broker_files){{-1, -1}})

/*
 * Neither blocks. Receiving gives -EPIPE at the end, -EPROTO for another version, and -EMFILE with
 * the message if its descriptors found no room.
 */
int broker_send(int fd, struct broker_message *message, struct broker_files files);
int broker_receive(int fd, struct broker_message *message, struct broker_files *files);
void broker_close_files(struct broker_files *files);

/*
 * A user's names bear a label: host_outer_uid, unless broker_choose_label has found that taken by
 * another user. All are names of SOCK_SEQPACKET sockets.
 */
struct util_unix_name broker_lock_name(uint64_t label, const struct in6_addr *scope);
struct util_unix_name broker_prefix_name(uint64_t label, const struct in6_addr *scope,
                                         uint8_t prefix);

/* Held for a moment by an id that has been bound, and may be about to listen. */
struct util_unix_name broker_bound_name(uint64_t label, const struct in6_addr *scope,
                                        uint64_t service_id);

/* Each returns a non-blocking socket, or -EACCES if the peer is another user. */
int broker_connect(const struct util_unix_name *name);
int broker_accept(int listener);
