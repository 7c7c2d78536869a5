/*
 * What `verbena inject` and a program say to each other: one request and one reply, over a
 * SOCK_SEQPACKET connection to the program's abstract socket.
 */
#pragma once

#include "device/fault/spec.h"

#define FAULT_SOCKET_PREFIX "verbena-inject-" /* a random number follows */

enum {
    FAULT_MESSAGE_VERSION = 1,
};

/* Both texts are terminated. */
struct fault_request {
    uint32_t version;
    uint32_t qp;     /* or 0 */
    char device[64]; /* or empty */
    char spec[1024];
};

/* A program that has none of what is named changes nothing. */
enum fault_outcome {
    FAULT_DONE,
    FAULT_NO_DEVICE, /* the text lists those that it has */
    FAULT_NO_QP,
    FAULT_REFUSED, /* the text says why */
    FAULT_BUSY,    /* nothing has changed: ask again */
};

struct fault_reply {
    uint32_t outcome;
    struct fault_problem problem;
};

/* Checks a request of which `size` bytes came, and parses it as fault_parse does. */
bool fault_read_request(const struct fault_request *request, size_t size, bool over_tcp,
                        struct fault_spec *spec, struct fault_problem *problem);
