/* Names that both the text of calls and the command use. They take any value. */
#pragma once

#include "watch/journal/records.h"

static inline const char *journal_qp_type_name(unsigned type)
{
    static const char *const names[] = {[IBV_QPT_RC] = "RC",
                                        [IBV_QPT_UC] = "UC",
                                        [IBV_QPT_UD] = "UD",
                                        [IBV_QPT_RAW_PACKET] = "RAW_PACKET",
                                        [IBV_QPT_XRC_SEND] = "XRC_INI",
                                        [IBV_QPT_XRC_RECV] = "XRC_TGT"};

    return type < UTIL_COUNT(names) && names[type] ? names[type] : "DRIVER";
}

/* In bytes, or 0. */
static inline unsigned journal_mtu(unsigned mtu)
{
    return mtu >= IBV_MTU_256 && mtu <= IBV_MTU_4096 ? 128U << mtu : 0;
}
