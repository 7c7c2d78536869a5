/* The three ways in which RDMA reports a failure. The guide's programs end at the first one. */
#pragma once

#include <err.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Verbs that make an object return NULL, and calls of librdmacm NULL or -1. Both set errno. */
static inline void check(bool succeeded, const char *call)
{
    if (!succeeded)
        err(1, "%s", call);
}

/* Most other verbs return 0 or the error's number, which a few drivers negate. */
static inline void check_verb(int error, const char *call)
{
    if (error)
        errx(1, "%s: %s", call, strerror(abs(error)));
}

/* Work that was posted can still fail. Its completion says so. */
static inline void check_status(const struct ibv_wc *wc)
{
    if (wc->status != IBV_WC_SUCCESS)
        errx(1, "request %" PRIu64 ": %s", wc->wr_id, ibv_wc_status_str(wc->status));
}
