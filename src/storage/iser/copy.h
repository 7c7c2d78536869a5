/* Copying between files and LUNs, with many transfers in flight. */
#pragma once

#include "storage/iser/client.h"

/* A LUN of a session that is logged in, or else the file at `name`. */
struct iser_copy_end {
    const char *name; /* "-" as a destination is standard output */
    struct verbena_iser_session *session;
    uint32_t lun;
    struct iser_url_text url; /* what `name` points to, for a LUN */
};

struct iser_copy {
    struct iser_copy_end from, to;
    /* Called after every piece. False stops the copy. */
    bool (*progress)(void *context, uint64_t done, uint64_t total);
    void *context;

    uint64_t size;
    bool written; /* a write to the destination itself has begun */
    char error[2048];
};

/* Logs in for each end whose URL has a scheme. After a failure the client has been told why. */
bool iser_copy_log_in(struct iser_copy *copy, const struct iser_client *client,
                      const struct iser_url urls[2]);
void iser_copy_log_out(struct iser_copy *copy);

/*
 * Copies all of the source, and flushes it. Sizes and permissions are checked before the first
 * write. A regular file is replaced only by a whole copy, and a LUN keeps what lies past the copy.
 * Files stay locked until the end. Zeros become holes in a regular file and in a thin LUN.
 */
bool iser_copy(struct iser_copy *copy);
