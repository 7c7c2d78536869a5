/*
 * The shared counters of one process, as they lie in its memfd. Writer and reader may come from
 * different releases: a new counter takes a spare place, and any other change needs a new version.
 */
#pragma once

#include <netinet/in.h>

#include "common/util/base.h"

#define COUNTERS_MAGIC 0x56424e43U
#define COUNTERS_VERSION 1
#define COUNTERS_MAX_QPS 65536
#define COUNTERS_MAX_ENDPOINTS 65536
#define COUNTERS_MAX_PEERS 4096
#define COUNTERS_PLACES 40

/* Abstract socket names: a process's (its id, its memfd's number) and an exporter's (uid, seat). */
#define COUNTERS_PROCESS_PREFIX "verbena-counters-"
#define COUNTERS_EXPORT_NAME "verbena-export-%u-%u"
#define COUNTERS_EXPORT_SEATS 4

/* Every counter, in the order of the layout. Add at the end only. */
#define COUNTERS_FIELDS(X)                                                                   \
    X(tx_bytes) /* as on the wire: headers and retransmissions included */                   \
    X(rx_bytes)                                                                              \
    X(tx_packets)                                                                            \
    X(rx_packets)                                                                            \
    X(tx_payload_bytes) /* the program's data, each byte once */                             \
    X(rx_payload_bytes)                                                                      \
    X(retransmitted_packets)                                                                 \
    X(naks_sent) /* fatal NAKs and iWARP Terminates: neither sequence nor RNR NAKs */        \
    X(naks_received)                                                                         \
    X(sequence_naks_sent)                                                                    \
    X(sequence_naks_received)                                                                \
    X(rnr_naks_sent)                                                                         \
    X(rnr_naks_received)                                                                     \
    X(rnr_forgiven) /* a late receive was waited for where an adapter would have given up */ \
    X(timeouts)     /* a timer made the requester send again */                              \
    X(duplicates)                                                                            \
    X(out_of_sequence)                                                                       \
    X(icrc_errors) /* iWARP's CRC errors too */                                              \
    X(malformed_packets)                                                                     \
    X(wrong_source)                                                                          \
    X(unknown_qp)                                                                            \
    X(wrong_qkey)                                                                            \
    X(wrong_pkey)                                                                            \
    X(remote_access_errors) /* counted by the responder that refuses */                      \
    X(invalid_requests)     /* likewise */                                                   \
    X(no_receive_drops)                                                                      \
    X(send_errors) /* the socket refused a packet */                                         \
    X(cnps_sent)                                                                             \
    X(cnps_received)                                                                         \
    X(ecn_marks) /* packets that arrived marked CE */                                        \
    X(faults_injected)                                                                       \
    X(completion_errors)                                                                     \
    X(sniffer_drops)                                                                         \
    X(read_depth_forgiven) /* a Read or atomic beyond max_dest_rd_atomic was let through */  \
    X(mistakes_forgiven)   /* this and the next two: see docs/accommodations.md */           \
    X(differences_hidden)                                                                    \
    X(peer_workarounds)

/* One set of counters. A port, a QP and a peer have the same. */
struct counters_set {
    union {
        struct {
#define COUNTERS_MEMBER(name) uint64_t name;
            COUNTERS_FIELDS(COUNTERS_MEMBER)
#undef COUNTERS_MEMBER
        };
        uint64_t values[COUNTERS_PLACES];
    };
};

enum counters_link {
    COUNTERS_LINK_NONE,
    COUNTERS_LINK_UDP,
    COUNTERS_LINK_RING,
    COUNTERS_LINK_TCP,
};

struct counters_qp {
    uint32_t serial; /* odd while the slot is in use; changes whenever the counts start afresh */
    uint32_t next_free;
    uint32_t number;
    uint32_t peer_qp;     /* 0 if unknown */
    struct in6_addr peer; /* all zeros without a single peer */
    uint8_t type;         /* enum ibv_qp_type */
    uint8_t state;        /* enum ibv_qp_state */
    uint8_t link;         /* enum counters_link */
    uint8_t spare[29];
    struct counters_set count;
};

enum counters_endpoint_state {
    COUNTERS_ENDPOINT_IDLE,
    COUNTERS_ENDPOINT_BOUND,
    COUNTERS_ENDPOINT_LISTEN,
    COUNTERS_ENDPOINT_RESOLVED, /* the peer's address or route is known */
    COUNTERS_ENDPOINT_CONNECTING,
    COUNTERS_ENDPOINT_ESTABLISHED,
    COUNTERS_ENDPOINT_DISCONNECTING,
    COUNTERS_ENDPOINT_CLOSED,
};

/* An address of all zeros is a wildcard or unknown. Ports are in host order. */
struct counters_endpoint {
    uint32_t serial; /* odd while the slot is in use */
    uint32_t next_free;
    struct in6_addr local, peer;
    uint16_t local_port, peer_port;
    uint16_t port_space; /* enum rdma_port_space */
    uint8_t state;       /* enum counters_endpoint_state */
    uint8_t spare_byte;
    uint32_t qp; /* 0 if none */
    uint8_t spare[12];
};

/* What is not in a live QP: destroyed QPs' totals, and datagrams. Entry 0 takes the overflow. */
struct counters_peer {
    struct in6_addr address;
    struct counters_set count;
};

struct counters_header {
    uint32_t magic, version;
    uint64_t id; /* random; also in the name of the process's socket */
    char device[64];
    char transport[16]; /* "roce" or "iwarp" */
    char command[16];
    struct in6_addr address; /* the device's main address */
    uint32_t mtu;            /* the port's active RDMA MTU in bytes, or 0 */
    uint32_t down;
    uint32_t qps_used, endpoints_used, peers_used; /* slots from here on were never touched */
    uint32_t spare[27];
    struct counters_set port;
};

struct counters_layout {
    struct counters_header header;
    struct counters_qp qps[COUNTERS_MAX_QPS];
    struct counters_endpoint endpoints[COUNTERS_MAX_ENDPOINTS];
    struct counters_peer peers[COUNTERS_MAX_PEERS];
};

_Static_assert(sizeof(struct counters_header) == 576 && sizeof(struct counters_qp) == 384 &&
                   sizeof(struct counters_endpoint) == 64 && sizeof(struct counters_peer) == 336,
               "a change of size needs a new COUNTERS_VERSION");
