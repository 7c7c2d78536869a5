/*
 * Profiles: what real adapters allow, as plain data. The device keeps to one under --like, and a
 * program's requests can be compared with them all.
 */
#pragma once

#include "common/util/base.h"

/* Most have the names that ibv_devinfo -v gives them. */
enum profile_limit {
    PROFILE_MAX_QP,
    PROFILE_MAX_QP_WR,
    PROFILE_MAX_SGE,
    PROFILE_MAX_INLINE_DATA,
    PROFILE_MAX_RD_ATOM,
    PROFILE_MAX_CQ,
    PROFILE_MAX_CQE,
    PROFILE_MAX_MR,
    PROFILE_MAX_MR_SIZE,
    PROFILE_MAX_MW,
    PROFILE_MAX_PD,
    PROFILE_MAX_AH,
    PROFILE_MAX_SRQ,
    PROFILE_MAX_SRQ_WR,
    PROFILE_MAX_SRQ_SGE,
    PROFILE_MAX_MCAST_GRP,
    PROFILE_MAX_MCAST_QP_ATTACH,
    PROFILE_MAX_MSG_SZ,
    PROFILE_MAX_CQ_COUNT,
    PROFILE_MAX_CQ_PERIOD, /* in microseconds */
    PROFILE_NUM_COMP_VECTORS,
    PROFILE_GID_TBL_LEN,
    PROFILE_LIMITS,
};

/* What some adapter lacks. */
enum profile_feature {
    PROFILE_IWARP = 1 << 0,
    PROFILE_ROCE_V1 = 1 << 1,
    PROFILE_UC = 1 << 2,
    PROFILE_XRC = 1 << 3,
    PROFILE_RAW_PACKET = 1 << 4,
    PROFILE_SRQ = 1 << 5,
    PROFILE_SRQ_RESIZE = 1 << 6,
    PROFILE_ATOMICS = 1 << 7,
    PROFILE_ATOMIC_WRITE = 1 << 8,
    PROFILE_FLUSH = 1 << 9,
    PROFILE_WINDOWS = 1 << 10,
    PROFILE_ON_DEMAND = 1 << 11,
    PROFILE_MULTICAST = 1 << 12,
    PROFILE_TIMESTAMPS = 1 << 13,
    PROFILE_CQ_MODERATION = 1 << 14,
    PROFILE_ECE = 1 << 15,
};

struct profile {
    const char *name;                /* as --like takes it */
    const char *adapter;             /* for a sentence: "an Intel E810" */
    uint64_t limits[PROFILE_LIMITS]; /* 0 where no source gives one */
    unsigned lacks;                  /* enum profile_feature */
    bool vector_per_cpu;             /* it has a completion vector for each CPU */
    unsigned cqe_size;               /* the bytes that a CQ locks for each entry; 0 if not known */
};

enum {
    PROFILE_COUNT = 4
};

/* In the order of their names in PROFILE_NAMES. */
extern const struct profile profiles[PROFILE_COUNT];

#define PROFILE_NAMES "connectx-6, bnxt, e810 or rxe"

/* Ignores case, '-', '_' and spaces, so that "ConnectX6" is found. NULL if there is none. */
const struct profile *profile_find(const char *name);

/* In these two, NULL is the profile that has everything. */

static inline bool profile_lacks(const struct profile *profile, enum profile_feature feature)
{
    return profile && (profile->lacks & feature);
}

/* UINT64_MAX where there is no limit, or none is known. */
uint64_t profile_limit(const struct profile *profile, enum profile_limit limit);

/* For a sentence: "has no UC QPs". */
const char *profile_feature_name(enum profile_feature feature);
