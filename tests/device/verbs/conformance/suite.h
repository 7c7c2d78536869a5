/*
 * The conformance suite. Its expected values come from the InfiniBand specification and the verbs
 * manual pages, and on iWARP from RFC 5040, 5041 and 7306. Where they allow two answers, a test
 * accepts both.
 */
#pragma once

#include <arpa/inet.h>

#include "device/verbs/rig/rig.h"

/* What one transport has and the other lacks. */
enum property {
    UNRELIABLE = 1 << 0, /* UC and UD QPs, and address handles */
    XRC = 1 << 1,
    QP_ATTRIBUTES = 1 << 2, /* the program sets a QP's path, PSNs and rights, step by step */
    RETRIES = 1 << 3,       /* a request is pending until it is acknowledged, and is sent again */
    SEND_WITH_IMM = 1 << 4,
    ATOMIC_WRITE = 1 << 5,
    TERMINATES = 1 << 6, /* iWARP: a QP that fails or stops ends its peer's too */
    FLUSH = 1 << 7,
    ECE = 1 << 8,
};

bool suite_has(unsigned properties);
/* RC, UC and UD follow each other. This is the last of them that the device has. */
#define LAST_QP_TYPE (suite_has(UNRELIABLE) ? IBV_QPT_UD : IBV_QPT_RC)

void suite_add(const char *file, const char *name, unsigned needs, void (*run)(void));

/*
 * Defines a test, whose full name is FILE.NAME. What it made through the rig is destroyed. A second
 * argument gives the properties without which it is left out.
 */
#define TEST(name, ...)                                       \
    static void name(void);                                   \
    __attribute__((constructor)) static void add_##name(void) \
    {                                                         \
        suite_add(__FILE__, #name, __VA_ARGS__ + 0, name);    \
    }                                                         \
    static void name(void)

/* Both QPs of a pair that has met a fatal error: in the Error state, and flushing new work. */
void suite_expect_broken(struct pair pair);

/* The peer's request failed before it left. The one receive is still posted, or on iWARP flushed.
 */
void suite_expect_no_message(struct end *end);

/*
 * Takes the completion of a request that the peer refuses. On iWARP a Send or a Write may have
 * succeeded already, since TCP had its bytes; an event then brings the error.
 */
void suite_expect_refused(struct end *end, enum ibv_wr_opcode op, uint64_t id,
                          enum ibv_wc_status status);
#define REFUSED_BY_PEER(end, opcode, id, status) \
    HERE(suite_expect_refused(end, IBV_WR_##opcode, id, IBV_WC_##status))

/* Posts the request on a fresh pair's `a`, and expects the responder to refuse it for its key. */
void suite_expect_access_error(struct pair pair, struct work work);
#define ACCESS_ERROR(pair, opcode, ...) \
    suite_expect_access_error(pair, (struct work){.op = IBV_WR_##opcode, __VA_ARGS__})
