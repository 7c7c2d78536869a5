#include "common/profile/profile.h"

#include <ctype.h>
#include <string.h>
#include <unistd.h>

static bool same_name(const char *a, const char *b)
{
    for (;; a++, b++) {
        a += strspn(a, "-_ ");
        b += strspn(b, "-_ ");
        if (tolower((unsigned char)*a) != tolower((unsigned char)*b))
            return false;
        if (!*a)
            return true;
    }
}

const struct profile *profile_find(const char *name)
{
    for (const struct profile *profile = profiles; profile < profiles + PROFILE_COUNT; profile++)
        if (same_name(name, profile->name))
            return profile;
    return NULL;
}

uint64_t profile_limit(const struct profile *profile, enum profile_limit limit)
{
    if (profile && profile->vector_per_cpu && limit == PROFILE_NUM_COMP_VECTORS)
        return (uint64_t)sysconf(_SC_NPROCESSORS_CONF);
    return profile && profile->limits[limit] ? profile->limits[limit] : UINT64_MAX;
}

const char *profile_feature_name(enum profile_feature feature)
{
    switch (feature) {
    case PROFILE_IWARP:
        return "iWARP";
    case PROFILE_ROCE_V1:
        return "RoCE v1";
    case PROFILE_UC:
        return "UC QPs";
    case PROFILE_XRC:
        return "XRC";
    case PROFILE_RAW_PACKET:
        return "raw-packet QPs";
    case PROFILE_SRQ:
        return "SRQs";
    case PROFILE_SRQ_RESIZE:
        return "resizing of SRQs";
    case PROFILE_ATOMICS:
        return "atomic operations";
    case PROFILE_ATOMIC_WRITE:
        return "Atomic Write";
    case PROFILE_FLUSH:
        return "Flush operation";
    case PROFILE_WINDOWS:
        return "memory windows";
    case PROFILE_ON_DEMAND:
        return "on-demand paging";
    case PROFILE_MULTICAST:
        return "multicast";
    case PROFILE_TIMESTAMPS:
        return "completion timestamps";
    case PROFILE_CQ_MODERATION:
        return "CQ moderation";
    case PROFILE_ECE:
        return "enhanced connection establishment";
    }
    return "such feature";
}
