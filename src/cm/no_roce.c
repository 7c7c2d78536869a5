/* Stands in for RoCE in a tree that lacks it. */
#include <errno.h>

#include "transport/roce/roce.h"

#if !__has_include("transport/roce/CMakeLists.txt")
int roce_send_mad(const struct verbs_path *path UTIL_UNUSED, const void *mad UTIL_UNUSED,
                  size_t length UTIL_UNUSED)
{
    return -ENODEV;
}
#endif
