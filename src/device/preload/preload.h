/* Shared by the files of the preloaded library. */
#pragma once

#include <errno.h>
#include <stdatomic.h>

#include "common/util/log.h"

/* The library hides every other symbol. preload.map gives the verbs their versions. */
#define PRELOAD_EXPORT __attribute__((visibility("default")))

struct config;

/*
 * Reads the settings and hands them to the parts, once; it opens nothing. Returns NULL if they are
 * wrong, which it has then said. Neither function changes errno.
 */
const struct config *preload_settings(void);

/* The program has asked for RDMA: also opens the log and the capture. Returns 0 or -errno. */
int preload_start(void);

/* Whether this very process, and not a parent whose memory it borrows, has asked for RDMA. */
bool preload_started(void);

/*
 * Whether the code lies in a library whose file name starts with `prefix`. It takes the loader's
 * lock, so the caller must not hold the device's.
 */
bool preload_code_is_in(const void *code, const char *prefix);
bool preload_code_is_libfabric(const char *code);

/* The functions that we wrap */

struct preload_next {
    const char *name;
    void *_Atomic function;
};

void *preload_resolve(struct preload_next *next);

/* Whether `function` is the one to which our wrapper of that name, if there is one, passes calls.
 */
bool preload_is_next(const char *name, const void *function);

/* The definition of `function` that the program would have called without us. */
#define PRELOAD_NEXT(function_)                                                          \
    ({                                                                                   \
        static struct preload_next next                                                  \
            __attribute__((used, section("preload_next"))) = {.name = #function_};       \
        void *found = atomic_load_explicit(&next.function, memory_order_relaxed);        \
        (__typeof__(&(function_)))(UTIL_LIKELY(found) ? found : preload_resolve(&next)); \
    })

/* From our convention, 0 or a negative errno, to those of the verbs and of libc */

static inline int preload_errno(int result)
{
    if (UTIL_UNLIKELY(result))
        errno = -result;
    return -result;
}

static inline long preload_minus_one(long result)
{
    if (result >= 0)
        return result;
    errno = (int)-result;
    return -1;
}

static inline void *preload_object(int result, void *object)
{
    return preload_errno(result) ? NULL : object;
}

/* The same for a call that stores a new `struct type` in `made`. */
#define PRELOAD_MAKE(type, call)           \
    ({                                     \
        struct type *made = NULL;          \
        preload_errno(call) ? NULL : made; \
    })

/* Refuses a verb that the device lacks. */
static inline int preload_lacks(const char *verb, const char *feature)
{
    return util_refuse(EOPNOTSUPP, "%s: not supported: the device has no %s", verb, feature);
}
