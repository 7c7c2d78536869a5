/* Management datagrams, and the InfiniBand connection manager's messages that travel in them. */
#pragma once

#include <netinet/in.h>
#include <verbena/wire/base.h>

VERBENA_BEGIN_DECLS

#define VERBENA_MAD_SIZE 256
#define VERBENA_MAD_HEADER_SIZE 24
#define VERBENA_GSI_QP 1
#define VERBENA_GSI_QKEY 0x80010000U
#define VERBENA_MAD_CLASS_CM 0x07
#define VERBENA_MAD_METHOD_SEND 0x03
#define VERBENA_CM_CLASS_VERSION 2

struct verbena_mad {
    uint8_t base_version;
    uint8_t management_class;
    uint8_t class_version;
    uint8_t method; /* bit 7 marks a response */
    uint16_t status;
    uint16_t class_specific;
    uint64_t transaction_id;
    uint16_t attribute;
    uint32_t attribute_modifier;
};

/* The common header, which is VERBENA_MAD_HEADER_SIZE bytes long. */
int verbena_mad_parse(struct verbena_mad *mad, const void *bytes, size_t count);
size_t verbena_mad_build(void *out, const struct verbena_mad *mad);

/* "SubnAdm", "GetResp", "PathRecord" and so on; NULL if the value has no well-known name. */
const char *verbena_mad_class_name(const struct verbena_mad *mad);
const char *verbena_mad_method_name(const struct verbena_mad *mad);
const char *verbena_mad_attribute_name(const struct verbena_mad *mad);

/* The MAD's attribute. */
enum verbena_cm_type {
    VERBENA_CM_REQ = 0x10,
    VERBENA_CM_MRA = 0x11,
    VERBENA_CM_REJ = 0x12,
    VERBENA_CM_REP = 0x13,
    VERBENA_CM_RTU = 0x14,
    VERBENA_CM_DREQ = 0x15,
    VERBENA_CM_DREP = 0x16,
    VERBENA_CM_SIDR_REQ = 0x17,
    VERBENA_CM_SIDR_REP = 0x18,
};

/* Which message a REJ or an MRA answers. */
enum verbena_cm_answered {
    VERBENA_CM_ANSWERS_REQ = 0,
    VERBENA_CM_ANSWERS_REP = 1,
    VERBENA_CM_ANSWERS_OTHER = 2,
};

enum verbena_cm_transport {
    VERBENA_CM_TRANSPORT_RC = 0,
    VERBENA_CM_TRANSPORT_UC = 1,
    VERBENA_CM_TRANSPORT_RD = 2,
    VERBENA_CM_TRANSPORT_EXTENDED = 3, /* XRC, when extended_transport is 1 */
};

/* The usual reasons of a REJ. verbena_cm_reason_name knows them all. */
enum verbena_cm_reason {
    VERBENA_CM_REJ_NO_QP = 1,
    VERBENA_CM_REJ_NO_RESOURCES = 3,
    VERBENA_CM_REJ_TIMEOUT = 4,
    VERBENA_CM_REJ_UNSUPPORTED = 5,
    VERBENA_CM_REJ_INVALID_COMM_ID = 6,
    VERBENA_CM_REJ_INVALID_SERVICE_ID = 8,
    VERBENA_CM_REJ_INVALID_TRANSPORT = 9,
    VERBENA_CM_REJ_STALE_CONNECTION = 10,
    VERBENA_CM_REJ_INVALID_GID = 12,
    VERBENA_CM_REJ_INVALID_MTU = 26,
    VERBENA_CM_REJ_RESPONDER_RESOURCES = 27,
    VERBENA_CM_REJ_CONSUMER = 28,
    VERBENA_CM_REJ_INVALID_CLASS_VERSION = 31,
};

enum verbena_sidr_status {
    VERBENA_SIDR_SUCCESS = 0,
    VERBENA_SIDR_UNSUPPORTED = 1,
    VERBENA_SIDR_REJECT = 2,
    VERBENA_SIDR_NO_QP = 3,
    VERBENA_SIDR_REDIRECT = 4,
    VERBENA_SIDR_UNSUPPORTED_VERSION = 5,
};

struct verbena_cm_path {
    struct in6_addr local_gid;
    struct in6_addr remote_gid;
    uint32_t flow_label;
    uint16_t local_lid;
    uint16_t remote_lid;
    uint8_t packet_rate;
    uint8_t traffic_class;
    uint8_t hop_limit;
    uint8_t service_level;
    uint8_t subnet_local;
    uint8_t ack_timeout;
};

#define VERBENA_CM_INFO_MAX 72
#define VERBENA_CM_PRIVATE_MAX 224

/*
 * Any CM message. "Local" is the sender. Fields that a type lacks are zero after parsing and
 * ignored when building. Timeouts are exponents: 4.096 microseconds times 2^n.
 */
struct verbena_cm {
    struct verbena_mad mad; /* mad.attribute is the enum verbena_cm_type */
    uint32_t local_id;      /* in SIDR messages, the request ID */
    uint32_t remote_id;     /* all but REQ and SIDR */

    uint64_t service_id;         /* REQ, SIDR_REQ, SIDR_REP */
    uint64_t ca_guid;            /* REQ, REP */
    uint32_t qp;                 /* the sender's in REQ, REP and SIDR_REP; the receiver's in DREQ */
    uint32_t qkey;               /* REQ, REP, SIDR_REP */
    uint32_t starting_psn;       /* REQ, REP: the first PSN that the sender expects */
    uint32_t local_eecn;         /* REQ, REP */
    uint8_t responder_resources; /* REQ, REP */
    uint8_t initiator_depth;     /* REQ, REP */
    uint8_t flow_control;        /* REQ, REP */
    uint8_t rnr_retry_count;     /* REQ, REP */
    uint8_t srq;                 /* REQ, REP */
    uint16_t pkey;               /* REQ, SIDR_REQ */

    /* REQ */
    uint32_t remote_eecn;
    uint8_t remote_response_timeout;
    uint8_t local_response_timeout;
    uint8_t transport; /* enum verbena_cm_transport */
    uint8_t extended_transport;
    uint8_t retry_count;
    uint8_t path_mtu; /* as enum ibv_mtu: 1 is 256 bytes, 5 is 4096 */
    uint8_t rdc_exists;
    uint8_t max_cm_retries;
    struct verbena_cm_path primary;
    struct verbena_cm_path alternate;

    uint8_t target_ack_delay; /* REP */
    uint8_t failover;         /* REP */
    uint8_t answered;         /* MRA, REJ: enum verbena_cm_answered */
    uint8_t service_timeout;  /* MRA */
    uint16_t reason;          /* REJ: enum verbena_cm_reason */
    uint8_t status;           /* SIDR_REP: enum verbena_sidr_status */

    uint8_t info_length; /* REJ, SIDR_REP: of `info`, at most VERBENA_CM_INFO_MAX */
    uint32_t vendor_id;  /* REQ, REP: whose ECE options mad.attribute_modifier holds; or 0 */
    const uint8_t *info;

    /* The wire has no length: parsing gives the type's whole room, and building pads with zeros. */
    size_t private_length;
    const uint8_t *private_data;
};

/*
 * Parses a whole MAD. Returns VERBENA_UNKNOWN, with `mad` filled in, for another class or
 * attribute, and VERBENA_CUT, with the fields that are there, for fewer than VERBENA_MAD_SIZE
 * bytes. The class version and the method are the caller's to check.
 */
int verbena_cm_parse(struct verbena_cm *message, const void *bytes, size_t count);

/*
 * Writes VERBENA_MAD_SIZE bytes. Of `mad`, a zero base version, class, class version or method
 * stands for the CM's own. Returns 0 for an unknown type, or private data or info that is too long.
 */
size_t verbena_cm_build(void *out, const struct verbena_cm *message);

/* The room for private data in a type of message; 0 for an unknown type. */
size_t verbena_cm_private_size(uint16_t type);

/* "REQ" and "invalid service ID"; NULL for an unknown value. */
const char *verbena_cm_type_name(uint16_t type);
const char *verbena_cm_reason_name(uint16_t reason);

/* One field of a message, for printers. */
struct verbena_cm_field {
    const char *name; /* the member's, with '_' for '.' */
    size_t end;       /* the bytes of the MAD that must be at hand for it to have been read */
    unsigned bits;
    uint64_t value;
    const struct in6_addr *gid; /* instead of `value`, if `bits` is 128 */
};

/* Gives the fields of the message's type, from index 0 until it returns false. */
bool verbena_cm_field(const struct verbena_cm *message, size_t index,
                      struct verbena_cm_field *field);

/* The IP addressing header, at the start of the private data of a REQ or SIDR_REQ. */
#define VERBENA_CM_IP_SIZE 36

struct verbena_cm_ip {
    uint8_t version; /* of the header: 0 */
    uint16_t source_port;
    struct in6_addr source; /* IPv4 addresses are mapped */
    struct in6_addr destination;
};

/* Returns VERBENA_UNKNOWN for a version other than 0, VERBENA_MALFORMED for a bad IP version. */
int verbena_cm_ip_parse(struct verbena_cm_ip *header, const void *bytes, size_t count);
size_t verbena_cm_ip_build(void *out, const struct verbena_cm_ip *header);

/* `port_space` is an enum rdma_port_space: 0x106 for TCP, 0x111 for UDP. */
static inline uint64_t verbena_cm_service_id(uint16_t port_space, uint16_t port)
{
    return (uint64_t)port_space << 16 | port;
}

/* Whether the low 16 bits are a port, and the private data starts with the IP addressing header. */
static inline bool verbena_cm_service_is_ip(uint64_t service_id)
{
    return service_id >> 24 == 1;
}

VERBENA_END_DECLS
