/* What a device allows: its own limits and features, narrowed by its profile. No lock is needed. */
#pragma once

#include "device/verbs/device.h"

/* A locally administered OUI, so that no program takes us for a vendor's adapter. */
enum {
    VERBS_VENDOR_ID = 0x025642
};

/* Flush, which the headers of rdma-core 44 lack. */
enum {
    VERBS_WR_FLUSH = 14,
    VERBS_WC_FLUSH = 8,
    VERBS_QP_EX_WITH_FLUSH = 1 << 11,
    VERBS_ACCESS_FLUSH_GLOBAL = 1 << 8,
    VERBS_ACCESS_FLUSH_PERSISTENT = 1 << 9,
    VERBS_FLUSH_RIGHTS = VERBS_ACCESS_FLUSH_GLOBAL | VERBS_ACCESS_FLUSH_PERSISTENT,
    /* The placement types and the selectivity levels, in ibv_wr_flush and in the FETH alike. */
    VERBS_FLUSH_GLOBAL = 1 << 0,
    VERBS_FLUSH_PERSISTENT = 1 << 1,
    VERBS_FLUSH_RANGE = 0,
    VERBS_FLUSH_REGION = 1,
};

uint64_t verbs_limit(const struct verbs_device *device, enum profile_limit limit);

/* Whose limit that is, for a sentence: "the device", or "an Intel E810 (--like e810)". */
struct verbs_owner_text {
    char text[64];
};

struct verbs_owner_text verbs_limit_owner(const struct verbs_device *device,
                                          enum profile_limit limit) UTIL_COLD;

/* The same for a device that has a profile. */
struct verbs_owner_text verbs_adapter(const struct verbs_device *device) UTIL_COLD;

/* Refuses with EINVAL a value above the limit. `name` is the program's word for the value. */
int verbs_check_limit(const struct verbs_device *device, const char *verb, const char *name,
                      uint64_t value, enum profile_limit limit);

/* Refuses with EOPNOTSUPP what the device's profile lacks. */
int verbs_check_feature(const struct verbs_device *device, const char *verb,
                        enum profile_feature feature);

/* The feature that a type of QP, or a request, needs; or 0. */
enum profile_feature verbs_qp_type_needs(enum ibv_qp_type type);
enum profile_feature verbs_opcode_needs(unsigned opcode);

bool verbs_has_flush(const struct verbs_device *device);
