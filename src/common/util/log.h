/* Verbena's own lines. Each starts with "verbena: " and goes out in one write. */
#pragma once

#include <stdarg.h>

#include "common/util/base.h"

/* Sends later lines to `fd` instead of standard error. */
void util_log_to(int fd);

/*
 * Prints one line; the format has no newline. Control characters in the result are escaped, so
 * users' text may be passed as it is. Leaves errno alone, raises no signal and is not a
 * cancellation point.
 */
void util_log(const char *format, ...) UTIL_COLD UTIL_PRINTF(1, 2);
void util_vlog(const char *format, va_list arguments) UTIL_COLD UTIL_PRINTF(1, 0);

/*
 * The same, but a line that equals a recent one is only counted. Returns whether it was printed.
 * The counts are printed when other lines displace it, at exit, and by util_log_repeats.
 */
bool util_log_counted(const char *format, ...) UTIL_COLD UTIL_PRINTF(1, 2);
void util_log_repeats(void);

/* util_write, but a closed pipe or a file at its size limit only gives the error. */
long util_write_without_signals(int fd, const void *bytes, size_t length);

/*
 * The same for all of the bytes. It waits even if a process that shares `fd` has made it
 * non-blocking. Returns 0 or a negative errno.
 */
int util_write_all(int fd, const void *bytes, size_t length);

/* Whether --explain is on. */
extern bool util_explaining;

/* A library is trying what the device takes, so this thread's refusals are nobody's mistake. */
extern _Thread_local bool util_probing;

/*
 * The one way to refuse a call: returns -error, and under --explain prints the reason. It always
 * does for EMFILE, since an adapter needs fewer descriptors, and libraries hide that error. The
 * format names the object, the rule and the values: "QP 0x%06x: ibv_post_send: ...".
 */
int util_refuse(int error, const char *format, ...) UTIL_COLD UTIL_PRINTF(2, 3);

/* Prints under --explain only. The arguments are not evaluated otherwise. */
#define util_explain(...) \
    (UTIL_UNLIKELY(util_explaining) ? (void)util_log_counted(__VA_ARGS__) : (void)0)
