/*
 * The conformance suite. Its expected values come from the InfiniBand specification and the verbs
 * manual pages. Where they allow two answers, a test accepts both.
 */
#pragma once

#include <arpa/inet.h>

#include "device/verbs/rig/rig.h"

void suite_add(const char *file, const char *name, void (*run)(void));

/* Defines a test, whose full name is FILE.NAME. What it made through the rig is destroyed. */
#define TEST(name)                                            \
    static void name(void);                                   \
    __attribute__((constructor)) static void add_##name(void) \
    {                                                         \
        suite_add(__FILE__, #name, name);                     \
    }                                                         \
    static void name(void)

/* Both QPs of a pair that has met a fatal error: in the Error state, and flushing new work. */
void suite_expect_broken(struct pair pair);

/* Posts the request on a fresh pair's `a`, and expects the responder to refuse it for its key. */
void suite_expect_access_error(struct pair pair, struct work work);
#define ACCESS_ERROR(pair, opcode, ...) \
    suite_expect_access_error(pair, (struct work){.op = IBV_WR_##opcode, __VA_ARGS__})
