/*
 * The storage and file protocols above RDMA. A connection is taken to speak one only when a message
 * proves it: as a rule the client's first, which each protocol prescribes. A port alone never does.
 */
#pragma once

#include "inspect/decode/event.h"

struct inspect_session {
    uint8_t protocol; /* enum inspect_upper_protocol */
    bool from_start;  /* the handshake was seen, so `from_client` is known */
    uint8_t attempts; /* the messages that have failed to prove a protocol */
    bool admin_queue; /* NVMe */
    uint16_t port;    /* the server's, or in mid-stream the lower */
};

/* The first packet or segment of a Send. */
struct inspect_message {
    const uint8_t *bytes;
    uint32_t captured;
    uint32_t length;
    bool whole; /* `length` is that of the whole message */
    bool from_client;
};

/* For a connection whose handshake was seen. For another, zero the session and set `port`. */
void inspect_session_start(struct inspect_session *session, uint16_t port,
                           const uint8_t *private_data, size_t length);

/* Returns whether `upper` was filled in. */
bool inspect_session_decode(struct inspect_session *session, const struct inspect_message *message,
                            struct inspect_upper *upper);

/* The rest is for the protocols' own files. */

struct inspect_upper_reader {
    const char *name;
    const char *key;
    bool (*proves)(const struct inspect_session *session, const struct inspect_message *message);
    bool (*decode)(const struct inspect_session *session, const struct inspect_message *message,
                   struct inspect_upper *upper);
};

extern const struct inspect_upper_reader inspect_iser_reader, inspect_nvme_reader,
    inspect_rpc_reader, inspect_smb_reader;

enum inspect_field_style {
    INSPECT_FIELD_HEX = 1,
    INSPECT_FIELD_BRIEF = 2,
    INSPECT_FIELD_KEY = 4, /* a memory key: eight hex digits, as --explain prints it */
};

void inspect_upper_add(struct inspect_upper *upper, const char *name, uint64_t value,
                       unsigned style);

/* Adds a word to the operation's name. */
void inspect_upper_say(struct inspect_upper *upper, const char *word);
