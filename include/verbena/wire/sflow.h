/* sFlow version 5, in which switches send sampled headers and their ports' counters. */
#pragma once

#include <netinet/in.h>
#include <verbena/wire/base.h>

VERBENA_BEGIN_DECLS

#define VERBENA_SFLOW_PORT 6343

/* What is left of a list of samples or records. */
struct verbena_sflow_list {
    const uint8_t *bytes;
    size_t length;
    uint32_t count;
};

struct verbena_sflow {
    struct in6_addr agent; /* IPv4 is mapped; zero if the agent gives none */
    uint32_t sub_agent;
    uint32_t sequence;
    uint32_t uptime_ms;
    struct verbena_sflow_list samples;
};

enum verbena_sflow_type {
    VERBENA_SFLOW_FLOW = 1,
    VERBENA_SFLOW_COUNTERS = 2,
    VERBENA_SFLOW_DISCARD = 5, /* a packet that the switch dropped */
};

/* The generic interface counters. A counter that the agent lacks is all ones. */
struct verbena_sflow_interface {
    uint32_t index;
    uint32_t type;
    uint64_t speed;     /* bits a second */
    uint32_t direction; /* 1 full duplex, 2 half, 3 in, 4 out */
    uint32_t status;    /* bit 0: administratively up; bit 1: operationally up */
    uint64_t in_octets;
    uint32_t in_unicast;
    uint32_t in_multicast;
    uint32_t in_broadcast;
    uint32_t in_discards;
    uint32_t in_errors;
    uint32_t in_unknown_protocols;
    uint64_t out_octets;
    uint32_t out_unicast;
    uint32_t out_multicast;
    uint32_t out_broadcast;
    uint32_t out_discards;
    uint32_t out_errors;
};

/* One sample, compact or expanded, with its best-known records decoded. */
struct verbena_sflow_sample {
    enum verbena_sflow_type type;
    uint32_t sequence;
    uint32_t source_type; /* 0: `source_index` is an ifIndex */
    uint32_t source_index;

    /* Flow and discard samples. */
    uint32_t sampling_rate; /* one in so many; 0 for a discard */
    uint32_t sample_pool;
    uint32_t drops;  /* samples that the agent lost */
    uint32_t input;  /* an ifIndex; 0 if it is unknown or not one port */
    uint32_t output; /* the same */
    bool discarded;
    uint32_t discard_reason;

    /* The sampled header, for verbena_frame_parse; `header` is NULL if there is none. */
    const uint8_t *header;
    uint32_t header_length;
    uint32_t frame_length; /* on the wire, with the bytes that were stripped */
    uint32_t stripped;     /* the FCS, as a rule */
    int link;              /* enum verbena_link */

    /* Counter samples. */
    bool has_interface;
    bool has_ethernet;
    struct verbena_sflow_interface interface;
    uint32_t alignment_errors; /* from the Ethernet record */
    uint32_t fcs_errors;
    uint32_t symbol_errors;
    const char *port_name; /* not terminated, and any bytes; or NULL */
    uint32_t port_name_length;

    struct verbena_sflow_list records; /* all of them, for verbena_sflow_record */
};

struct verbena_sflow_record {
    uint32_t format; /* the enterprise in the upper 20 bits */
    uint32_t length;
    const uint8_t *bytes;
};

/* Parses a datagram's header. Returns VERBENA_UNKNOWN for another version. */
int verbena_sflow_parse(struct verbena_sflow *datagram, const void *bytes, size_t count);

/*
 * Both return 1 and the next item, 0 at the end, or VERBENA_CUT or VERBENA_MALFORMED, after which
 * the list is at its end. Samples of unknown types are skipped.
 */
int verbena_sflow_next(struct verbena_sflow *datagram, struct verbena_sflow_sample *sample);
int verbena_sflow_record(struct verbena_sflow_list *list, struct verbena_sflow_record *record);

VERBENA_END_DECLS
