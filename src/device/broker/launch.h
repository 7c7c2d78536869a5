/* Finding the broker, or starting one. */
#pragma once

#include <netinet/in.h>

/* The label for this user's names in the scope: see protocol.h. */
uint64_t broker_choose_label(const struct in6_addr *scope);

/*
 * Returns a connection to the broker of `scope`, which it starts if there is none; -EINPROGRESS
 * while another process is starting one; or another negative errno. It changes errno, and the
 * caller holds off cancellation.
 */
int broker_reach(uint64_t label, const struct in6_addr *scope);

/* The broker's program: verbena-broker, beside the library or program that holds this code. */
const char *broker_program(void);
