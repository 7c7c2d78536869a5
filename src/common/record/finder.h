/*
 * Finds and maps the records of the processes in this network namespace: one's own or, as root,
 * all. Their memory is untrusted input that changes while it is read.
 */
#pragma once

#include <sys/types.h>

#include "common/record/record.h"

/* One record. It stays readable after its process has ended. */
struct record_view {
    int fd;
    const void *memory;
    size_t size;
    uint64_t id;
    pid_t pid; /* 0 if it is outside our pid namespace */
    uid_t uid;
};

enum record_problem {
    RECORD_FINE,
    RECORD_SILENT,
    RECORD_DAMAGED,
    RECORD_OTHER_RELEASE,
    RECORD_NO_ROOM,
    RECORD_PROBLEMS,
};

/* Words to follow "its record", such as "is damaged". */
const char *record_problem_text(enum record_problem problem);

struct record_finder {
    bool (*known)(void *context, uint64_t id);                             /* NULL if none is */
    void (*found)(void *context, const struct record_view *view);          /* takes over the view */
    void (*missed)(void *context, pid_t pid, enum record_problem problem); /* may be NULL */
    void *context;
};

/*
 * Finds the listening records that are not yet known, even those of stopped processes. It waits at
 * most a second for those that are slow to answer. Returns 0 or a negative errno.
 */
int record_find(const struct record_kind *kind, const struct record_finder *finder);

/* Takes in what record_offer has brought to a non-blocking listener. Call it when that is readable.
 */
void record_receive(const struct record_kind *kind, int listener,
                    const struct record_finder *finder);

/* Maps a file that came some other way, or closes it. The caller sets `pid` and `uid`. */
enum record_problem record_view_open(struct record_view *view, const struct record_kind *kind,
                                     int fd);
void record_view_close(struct record_view *view);

/* False once the process has closed the record, ended or been killed: what it holds is final. */
bool record_view_alive(const struct record_view *view);

/* Unlike memcpy, it never sees half of an aligned word. `size` is a multiple of 8. */
void record_copy(void *to, const void *from, size_t size);

/*
 * Copies a slot that starts with a serial number, which is odd while the slot is in use. False for
 * one that is free, or changed hands meanwhile.
 */
bool record_copy_slot(void *to, const uint32_t *serial, size_t size);
