/* What the decoder finds in frames. An event, and all that it points to, lasts for one call. */
#pragma once

#include <verbena/wire.h>

#include "inspect/source/source.h"
#include "wire/frame.h"

enum inspect_event_type {
    INSPECT_PACKET,  /* InfiniBand or RoCE */
    INSPECT_MPA,     /* an iWARP Request or Reply */
    INSPECT_SEGMENT, /* a DDP segment */
    INSPECT_PAUSE,
    INSPECT_TCP, /* a TCP segment of an iWARP connection, after the events that it completes */
};

enum inspect_upper_protocol {
    INSPECT_UPPER_NONE,
    INSPECT_UPPER_ISER,
    INSPECT_UPPER_NVME,
    INSPECT_UPPER_RPC,
    INSPECT_UPPER_SMB,
};

#define INSPECT_UPPER_FIELDS 12

/* The operation of a storage or file protocol with which a Send starts. */
struct inspect_upper {
    enum inspect_upper_protocol protocol;
    char operation[96];
    unsigned count;
    struct inspect_upper_field {
        const char *name;
        uint64_t value;
        uint8_t hex_digits; /* at least so many; 0 for decimal */
        bool brief;         /* worth a place in the packet's one line */
        bool is_key;        /* of a memory region */
    } fields[INSPECT_UPPER_FIELDS];
};

#define INSPECT_NO_PSN UINT32_MAX

/* One side of a connection, as its REQ or REP describes it. */
struct inspect_side {
    uint32_t qp;
    uint32_t first_psn; /* that it sends; INSPECT_NO_PSN if the message is cut before it */
};

/* A REP together with its REQ. */
struct inspect_handshake {
    struct inspect_side active, passive;
    uint16_t mtu;
    uint16_t port; /* 0 unless the service is an IP port */
};

/* What a TCP segment is to its stream. */
struct inspect_tcp_news {
    bool repeated;       /* it brings no new bytes */
    bool after_loss;     /* it fills a hole that the receiver had reported */
    bool reordered;      /* it fills a hole that the receiver had not */
    uint64_t hole_frame; /* with the last two: the frame that first showed the hole */
    /* If not 0, this event is only to say that the capture lacks so many bytes before the frame. */
    uint32_t missed;
};

struct inspect_event {
    enum inspect_event_type type;
    uint64_t number; /* of the frame */
    uint64_t time;
    uint32_t length;                     /* of the frame, as it was on the wire */
    const struct inspect_record *record; /* as captured, with any tunnel or sFlow around it */
    const struct verbena_frame *frame;
    struct in6_addr source, destination; /* see inspect_host_text */
    uint64_t hosts;                      /* inspect_hosts_key of the two */

    /* Where within its source the frame was captured. See inspect_event_tap_key. */
    const struct wire_tap *tap;     /* never NULL; a pcapng packet's direction is in it too */
    const struct wire_extra *extra; /* never NULL */
    uint32_t interface;             /* as in the record */
    const char *interface_name;

    /* These are NULL where they do not apply. */
    const struct verbena_sflow *datagram;
    const struct verbena_sflow_sample *sample;
    uint64_t sample_weight; /* the packets that it stands for */
    const struct verbena_packet *packet;
    const struct verbena_cm *mad;   /* any MAD; only its `mad` unless `is_cm` */
    const struct verbena_cm_ip *ip; /* a REQ's or SIDR_REQ's addressing header */
    const struct inspect_handshake *handshake;
    const struct verbena_mpa *mpa;
    const struct verbena_fpdu *fpdu;
    const struct verbena_ddp *segment;
    const struct inspect_upper *upper;
    const struct inspect_tcp_news *tcp;

    int status;   /* of the packet or the segment: enum verbena_status */
    bool trimmed; /* by a switch, so its receiver discards it; `status` is VERBENA_CUT */
    bool is_cm;
    bool repeats_request; /* a CM REQ that was sent before, and has had no answer */
    bool has_source_qp;   /* from the DETH, or the connection's handshake */
    uint32_t source_qp;

    /* With `mpa`: its sender's first SYN. The frame is 0 unless MPA starts that stream. */
    uint64_t syn_frame, syn_time;

    /* Only `dump` sets these: see marks.h. */
    bool resend;
    uint32_t gap; /* the PSNs, or TCP's bytes, that are missing just before it */
};

typedef void inspect_event_handler(void *context, const struct inspect_event *event);

/* Whether it is one of those that `dump` prints and `analyze` counts as packets. */
static inline bool inspect_event_is_rdma(const struct inspect_event *event)
{
    return event->type <= INSPECT_SEGMENT;
}

/* The event's packet from its BTH on, if it has one. */
static inline const struct verbena_ib *inspect_event_ib(const struct inspect_event *event)
{
    return event->packet && event->packet->ib.headers ? &event->packet->ib : NULL;
}

/* Sets `source`, `destination` and `hosts`. */
void inspect_event_name_hosts(struct inspect_event *event, const struct verbena_frame *frame);

/*
 * Tells a source's taps apart: pcapng interfaces, a cooked capture's interfaces and mirror
 * sessions. It is 0 for a plain capture. An interface's two directions are one tap; a mirror's are
 * two.
 */
uint64_t inspect_event_tap_key(const struct inspect_event *event);

struct inspect_tap_text {
    char text[192];
};

/* "eth0", "ifindex 3", "erspan3 from 10.0.0.9 session 1 egress", or "" if it has no name. */
struct inspect_tap_text inspect_event_tap_text(const struct inspect_event *event);

/* "rocev2", "rocev1", "ib", "iwarp" or "pause" */
const char *inspect_protocol_key(enum verbena_protocol protocol);

/* "RC_SEND_ONLY", "READ_REQUEST", "MPA_REPLY" and so on; NULL if it has no known operation. */
const char *inspect_event_operation(const struct inspect_event *event);

/* "iSER" and "iser"; NULL for INSPECT_UPPER_NONE. */
const char *inspect_upper_name(enum inspect_upper_protocol protocol);
const char *inspect_upper_key(enum inspect_upper_protocol protocol);

struct inspect_decoder;

struct inspect_decoder *inspect_decoder_new(inspect_event_handler *handler, void *context);

/* Takes UDP to this port for RoCEv2, as well as UDP to 4791. 0 adds none. */
void inspect_decoder_set_roce_port(struct inspect_decoder *decoder, uint16_t port);
void inspect_decode(struct inspect_decoder *decoder, const struct inspect_record *record);

/* Gives what still waits behind holes in TCP streams, and frees the decoder. */
void inspect_decoder_finish(struct inspect_decoder *decoder);
