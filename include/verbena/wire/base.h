/* What all parsers share. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define VERBENA_BEGIN_DECLS extern "C" {
#define VERBENA_END_DECLS }
#else
#define VERBENA_BEGIN_DECLS
#define VERBENA_END_DECLS
#endif

/* What a parser returns: 0 or a negative errno. After a failure, what was read is still valid. */
enum verbena_status {
    VERBENA_OK = 0,
    VERBENA_CUT = -ENODATA,             /* the bytes end too soon */
    VERBENA_MALFORMED = -EBADMSG,       /* the bytes contradict the protocol */
    VERBENA_UNKNOWN = -EPROTONOSUPPORT, /* another protocol, version or opcode */
};

/* The verdict on a checksum. */
enum verbena_check {
    VERBENA_CHECK_UNKNOWN, /* it is absent, cut off or was not computed */
    VERBENA_CHECK_GOOD,
    VERBENA_CHECK_BAD,
};
