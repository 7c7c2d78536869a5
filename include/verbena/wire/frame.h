/*
 * Whole captured frames: from a link type and bytes, through VLANs and tunnels, to RDMA packets.
 *
 *     verbena_frame_parse(&frame, pcap_datalink(pcap), bytes, header->caplen, header->len);
 *     while (verbena_frame_next(&frame, &packet))
 *         ...
 */
#pragma once

#include <verbena/wire/ib.h>
#include <verbena/wire/route.h>

VERBENA_BEGIN_DECLS

/* The link types of pcap files. libpcap's own numbers for raw IP, 12 and 14, work too. */
enum verbena_link {
    VERBENA_LINK_NULL = 0,
    VERBENA_LINK_ETHERNET = 1,
    VERBENA_LINK_RAW = 101,
    VERBENA_LINK_LOOP = 108,
    VERBENA_LINK_LINUX_SLL = 113,
    VERBENA_LINK_ERF = 197,
    VERBENA_LINK_IPV4 = 228,
    VERBENA_LINK_IPV6 = 229,
    VERBENA_LINK_IPOIB = 242,
    VERBENA_LINK_INFINIBAND = 247,
    VERBENA_LINK_LINUX_SLL2 = 276,
};

bool verbena_link_known(int link);

/* What the innermost frame holds. */
enum verbena_protocol {
    VERBENA_PROTOCOL_OTHER,
    VERBENA_PROTOCOL_ROCEV2,
    VERBENA_PROTOCOL_ROCEV1,
    VERBENA_PROTOCOL_IB,
    VERBENA_PROTOCOL_TCP,   /* which may be iWARP: only its stream can tell */
    VERBENA_PROTOCOL_SFLOW, /* the payload is for verbena_sflow_parse */
    VERBENA_PROTOCOL_PAUSE,
};

/* The headers that were read in the innermost frame. */
enum verbena_layer {
    VERBENA_LAYER_ETHERNET = 1 << 0,
    VERBENA_LAYER_VLAN = 1 << 1,
    VERBENA_LAYER_IPV4 = 1 << 2,
    VERBENA_LAYER_IPV6 = 1 << 3,
    VERBENA_LAYER_LRH = 1 << 4,
    VERBENA_LAYER_GRH = 1 << 5,
    VERBENA_LAYER_UDP = 1 << 6,
    VERBENA_LAYER_TCP = 1 << 7,
};

enum verbena_tunnel {
    VERBENA_TUNNEL_NONE,
    VERBENA_TUNNEL_VXLAN,
    VERBENA_TUNNEL_GENEVE,
    VERBENA_TUNNEL_GRE,
    VERBENA_TUNNEL_ERSPAN1,
    VERBENA_TUNNEL_ERSPAN2,
    VERBENA_TUNNEL_ERSPAN3,
    VERBENA_TUNNEL_NVIDIA, /* GRE protocol 0x8949 */
    VERBENA_TUNNEL_MPLS,
    VERBENA_TUNNEL_IPIP, /* IPv4 or IPv6 in either */
    VERBENA_TUNNEL_SRV6,
    VERBENA_TUNNEL_VXLAN_GPE,
    VERBENA_TUNNEL_TZSP,
};

/* "vxlan", "erspan2" and so on. Later releases may add kinds. */
const char *verbena_tunnel_name(enum verbena_tunnel tunnel);

struct verbena_lrh {
    uint16_t destination_lid;
    uint16_t source_lid;
    uint16_t length; /* in bytes, from the LRH to the end of the ICRC */
    uint8_t virtual_lane;
    uint8_t service_level;
};

/* An 802.3x pause, or priority flow control. A quantum is the time of 512 bits; 0 resumes. */
struct verbena_pause {
    bool per_priority;
    uint8_t priorities; /* the entries of `quanta` that count; 1 for an 802.3x pause */
    uint16_t quanta[8];
};

struct verbena_frame {
    uint8_t protocol;   /* enum verbena_protocol */
    uint8_t layers;     /* enum verbena_layer */
    uint8_t tunnel;     /* the innermost: enum verbena_tunnel */
    uint8_t priority;   /* of the outer VLAN tag */
    uint16_t vlan;      /* of the outer VLAN tag */
    uint16_t ip_id;     /* IPv4 */
    uint32_t tunnel_id; /* its VNI, key, session or last label */
    uint64_t time_ns;   /* an ERF record's own time since 1970; else 0 */

    const uint8_t *destination_mac; /* six bytes, or NULL */
    const uint8_t *source_mac;
    struct verbena_route route; /* from the IP header or the GRH, and UDP or TCP */
    struct verbena_lrh lrh;
    struct verbena_tcp tcp;
    struct verbena_pause pause;

    const uint8_t *network; /* the IP header, or the LRH, or RoCEv1's GRH */
    const uint8_t *payload; /* the first BTH, or the payload of UDP or TCP */
    uint32_t length;        /* of the payload by its headers, whatever the capture claims */
    uint32_t captured;      /* how much of that is at hand */

    /* Kept by verbena_frame_next. */
    uint32_t next;
    uint32_t segment_size; /* not 0 if the frame is a batch that offload left unsplit */
    bool has_vcrc;
};

/*
 * Parses a frame of `length` bytes, of which `captured` are at hand. Returns VERBENA_UNKNOWN for an
 * unknown link type, and VERBENA_CUT or VERBENA_MALFORMED if the headers before the payload are not
 * whole. A frame of some other protocol is VERBENA_OK.
 */
int verbena_frame_parse(struct verbena_frame *frame, int link, const void *bytes, size_t captured,
                        size_t length);

/* One InfiniBand or RoCE packet of a frame. */
struct verbena_packet {
    struct verbena_ib ib;
    int status;           /* of verbena_ib_parse_cut */
    const uint8_t *bytes; /* from the BTH on */
    uint32_t length;      /* to the end of the ICRC */
    uint32_t captured;
    uint32_t index; /* in its batch, from 0 */
    uint32_t expected_icrc;
    enum verbena_check icrc;
    enum verbena_check vcrc;
};

/*
 * Gives the frame's next packet, with its checksums checked, or returns false. There are several in
 * a UDP batch that segmentation offload had not yet split; the ICRCs prove where each ends.
 */
bool verbena_frame_next(struct verbena_frame *frame, struct verbena_packet *packet);

VERBENA_END_DECLS
