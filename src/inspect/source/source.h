/* Where frames come from: a file, a network interface, an RDMA adapter or a switch's sFlow. */
#pragma once

#include <signal.h>

#include "inspect/source/census.h"

#define INSPECT_SNAP_MAX 262144

/* One captured frame. Its bytes last until the next is read. */
struct inspect_record {
    uint64_t number; /* from 1 */
    uint64_t time;   /* nanoseconds since 1970 */
    const uint8_t *bytes;
    uint32_t captured;
    uint32_t length;
    int link; /* as libpcap numbers it */

    /* Of a pcapng file; otherwise 0 and NULL. */
    uint32_t interface;         /* from 0, through all the file's sections */
    const char *interface_name; /* printable, or NULL; it lasts until the source is closed */
    uint8_t direction;          /* enum wire_direction */

    struct inspect_source *source; /* or NULL. The decoder adds to its census. */
};

enum inspect_read {
    INSPECT_READ_FAILED = -1,
    INSPECT_READ_END,
    INSPECT_READ_RECORD,
    INSPECT_READ_WAIT, /* nothing now: `fd` becomes readable when there is */
};

/* What a source calls before it blocks, so that output need not wait for more input. */
struct inspect_idle {
    void (*call)(void *context);
    void *context;
};

struct inspect_source {
    enum inspect_read (*read)(struct inspect_source *source, struct inspect_record *record,
                              struct inspect_problem *problem);
    void (*close)(struct inspect_source *source);
    /* The rest may be NULL. */
    int64_t (*drops)(struct inspect_source *source);   /* -1 if unknown */
    double (*progress)(struct inspect_source *source); /* 0 to 1; negative if unknown */
    void (*prefilter)(struct inspect_source *source, const char *libpcap_expression);

    char name[256];   /* for messages */
    const char *hint; /* why this kind of source may see no RDMA */
    int link;
    int fd;
    bool live;
    bool cut; /* the file ended in the middle of a frame */
    uint64_t frames;
    uint64_t first_time;
    uint32_t interfaces; /* that a pcapng file has described so far */
    struct inspect_census census;
    struct inspect_idle idle;
};

struct inspect_live_options {
    uint32_t snap;
    bool promiscuous;
    bool own_device; /* an RDMA device by this name is Verbena's */
};

/* `path` may be "-". */
struct inspect_source *inspect_open_file(const char *path, struct inspect_problem *problem);
struct inspect_source *inspect_open_interface(const char *name,
                                              const struct inspect_live_options *options,
                                              struct inspect_problem *problem);
struct inspect_source *inspect_open_adapter(const char *name,
                                            const struct inspect_live_options *options,
                                            struct inspect_problem *problem);
struct inspect_source *inspect_open_sflow(const char *endpoint, struct inspect_problem *problem);

/* One of the last three, by the name's form. */
struct inspect_source *inspect_open_live(const char *name,
                                         const struct inspect_live_options *options,
                                         struct inspect_problem *problem);

/* Set by SIGINT, SIGTERM and SIGHUP once inspect_catch_signals has been called. */
extern volatile sig_atomic_t inspect_interrupted;
void inspect_catch_signals(void);
void inspect_interrupt_after(uint64_t seconds);

/* Waits until `fd` is readable or a signal has been caught. */
void inspect_wait(int fd, const struct inspect_idle *idle);

/* Reads and numbers one record, for a caller that merges several files. */
enum inspect_read inspect_source_next(struct inspect_source *source, struct inspect_record *record,
                                      struct inspect_problem *problem);

/*
 * Gives every record to `visit`, until that returns false, the source ends or a signal is caught.
 * With `progress`, a long read says on a terminal how far it is.
 */
bool inspect_source_run(struct inspect_source *source,
                        bool (*visit)(void *context, const struct inspect_record *record),
                        void *context, bool progress, struct inspect_problem *problem);

/* Says on standard error that the source held no RDMA, why that happens, and what would see it. */
void inspect_source_explain_silence(const struct inspect_source *source);
