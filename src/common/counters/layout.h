/*
 * The shared counters of one process, as they lie in its memfd. Writer and reader may come from
 * different releases: a new counter takes a spare place, and any other change needs a new version.
 *
 * Each thing is counted in one place, so that threads share no cache line. The process's total is
 * the sum of `ports`, `retired`, `surplus` and the QPs in use; a peer's is the sum of its entries
 * in `peers` and its QPs.
 */
#pragma once

#include <netinet/in.h>

#include "common/record/record.h"

#define COUNTERS_MAGIC 0x56424e43U
#define COUNTERS_VERSION 2
#define COUNTERS_MAX_QPS 65536
#define COUNTERS_MAX_ENDPOINTS 65536
#define COUNTERS_MAX_PEERS 16384
#define COUNTERS_SHARDS 32
#define COUNTERS_PLACES 40
#define COUNTERS_CGROUP_SIZE 4096

/* An exporter's abstract socket: its uid and its seat. */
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

/* The operations that the watch layer counts. */
enum counters_operation {
    COUNTERS_SEND,
    COUNTERS_WRITE,
    COUNTERS_READ,
    COUNTERS_ATOMIC,
    COUNTERS_RECEIVE,
    COUNTERS_OPERATIONS,
};

/* Bucket i ends below COUNTERS_LATENCY_FIRST << i nanoseconds. The last has no end. */
#define COUNTERS_LATENCY_BUCKETS 26
#define COUNTERS_LATENCY_FIRST 512

/* What the watch layer can know: a program's own requests and their completions. */
struct counters_work {
    uint64_t sent_bytes, read_bytes, received_bytes;
    uint64_t operations[COUNTERS_OPERATIONS];
    uint64_t latency_sum, latency[COUNTERS_LATENCY_BUCKETS];
    uint64_t completion_errors, retries_exceeded, naks_received;
};

/* One set of counters. A port, a QP and a peer have the same. */
struct counters_set {
    union {
        struct counters_work work; /* unless the origin is COUNTERS_FROM_DEVICE */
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
    uint8_t port;         /* 0 if unknown; a device's QPs are on port 1 */
    uint8_t unseen;       /* the program may post to it in ways that the layer cannot see */
    uint8_t spare[27];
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

/*
 * What is not in a live QP: destroyed QPs' totals, and datagrams. An address has an entry for each
 * shard that counted for it. The address of all zeros takes the overflow.
 */
struct counters_peer {
    struct in6_addr address;
    uint32_t shard;
    uint8_t spare[44];
    struct counters_set count;
};

/* A peer that InfiniBand addresses by LID alone stands as 100::LID, in RFC 6666's discard prefix.
 */
static inline struct in6_addr counters_lid_address(uint16_t lid)
{
    return (struct in6_addr){.s6_addr = {1, [14] = (uint8_t)(lid >> 8), (uint8_t)lid}};
}

/* The LID of such an address, or else 0. */
static inline uint16_t counters_address_lid(const struct in6_addr *address)
{
    uint16_t lid = (uint16_t)(address->s6_addr[14] << 8 | address->s6_addr[15]);
    struct in6_addr expected = counters_lid_address(lid);

    return IN6_ARE_ADDR_EQUAL(address, &expected) ? lid : 0;
}

enum counters_origin {
    COUNTERS_FROM_DEVICE,
    COUNTERS_FROM_LAYER,           /* above an adapter */
    COUNTERS_FROM_LAYER_ON_DEVICE, /* above Verbena's device, which has a record of its own */
    COUNTERS_ORIGINS,
};

struct counters_header {
    struct record_header record;
    char device[64];
    char transport[16]; /* "roce" or "iwarp" */
    char command[16];
    struct in6_addr address; /* the device's main address */
    uint32_t mtu;            /* the port's active RDMA MTU in bytes, or 0 */
    uint32_t down;
    uint32_t qps_used, endpoints_used, peers_used; /* slots from here on were never touched */
    uint32_t origin;                               /* enum counters_origin */
    uint32_t retirements; /* odd while a QP's counts move to `retired` and to its peer */
    uint32_t pid,
        pid_namespace; /* as it sees them, to pair its records where a reader sees no pid */
    uint32_t spare[23];
};

struct counters_layout {
    struct counters_header header;
    struct counters_set retired;                /* the counts of destroyed QPs */
    struct counters_qp surplus;                 /* all QPs past the limit, in one slot */
    struct counters_set ports[COUNTERS_SHARDS]; /* what belongs to no QP */
    uint8_t spare[64];
    char cgroup[COUNTERS_CGROUP_SIZE]; /* its /proc/self/cgroup, which readers may come too late for
                                        */
    struct counters_qp qps[COUNTERS_MAX_QPS];
    struct counters_endpoint endpoints[COUNTERS_MAX_ENDPOINTS];
    struct counters_peer peers[COUNTERS_MAX_PEERS];
    uint16_t peer_index[2 * COUNTERS_MAX_PEERS]; /* the writer's hash table: an index plus one */
};

_Static_assert(sizeof(struct counters_header) == 256 && sizeof(struct counters_qp) == 384 &&
                   sizeof(struct counters_endpoint) == 64 && sizeof(struct counters_peer) == 384,
               "a change of size needs a new COUNTERS_VERSION");
_Static_assert(offsetof(struct counters_layout, qps) % 128 == 0,
               "QPs share no cache line, nor a pair of lines that is fetched together");

#define COUNTERS_KIND                                                                \
    {                                                                                \
        "counters", COUNTERS_MAGIC, COUNTERS_VERSION, sizeof(struct counters_layout) \
    }
