/*
 * The other end of a connection, in the snapshots of this host's processes or of its cluster's.
 * Nothing here waits for a process, so a stopped one is read like any other. It may change errno.
 */
#pragma once

#include "common/snapshot/reader.h"

/* The QPs and ids of many processes. Its fields are its own. */
struct snapshot_index {
    struct snapshot_process *processes; /* the first is the one that it was loaded for */
    struct snapshot_entry *entries;     /* sorted */
    size_t process_count, entry_count;
    bool partial; /* some process may be missing */
    bool has_looked_for_hidden, has_found_hidden;
};

/*
 * Takes the view of process `pid`, which stays the caller's and must last. With `others`, it also
 * maps the snapshots that can be found and read, and may be of its peers.
 */
void snapshot_index_load(struct snapshot_index *index, const struct snapshot_view *view, pid_t pid,
                         bool others);
void snapshot_index_free(struct snapshot_index *index);

/* What one process sees of an index. A zeroed one finds nothing. Its fields are its own. */
struct snapshot_peers {
    struct snapshot_index *index;
    const struct snapshot_process *own;
    bool partial; /* some process of the host could not be read */
};

/*
 * One index serves all processes of a host, or of a cluster. Returns false, with `peers` zeroed, if
 * this process needs another.
 */
bool snapshot_peers_of(struct snapshot_peers *peers, struct snapshot_index *index,
                       const struct snapshot_view *view, pid_t pid);

enum snapshot_sight {
    SNAPSHOT_OUT_OF_SIGHT,
    SNAPSHOT_ABSENT, /* its host is in sight, and no snapshot there has it */
    SNAPSHOT_FOUND,
};

struct snapshot_peer {
    enum snapshot_sight sight;
    bool local; /* its address is this host's */
    struct {
        uint32_t number; /* or 0 */
        pid_t pid;
    } connected_to_us; /* where it is not found: another QP at its address that names ours */
    /* The rest is for one that is found. */
    pid_t pid;
    bool stopped;
    struct snapshot_port port;
    struct snapshot_rq rq; /* its own, or its SRQ's */
    struct snapshot_qp qp;
};

/* `qp` and `port` are the process's own. */
void snapshot_find_peer(const struct snapshot_peers *peers, const struct snapshot_qp *qp,
                        const struct snapshot_port *port, struct snapshot_peer *peer);

struct snapshot_cm_peer {
    pid_t pid; /* 0 if it was not found */
    bool stopped;
    struct snapshot_cm_id id;
    struct snapshot_channel channel;
};

/* The id at the other end, or else the listener there. */
void snapshot_find_cm_peer(const struct snapshot_peers *peers, const struct snapshot_cm_id *id,
                           struct snapshot_cm_peer *peer);

/*
 * /proc/PID shows no files once the main thread has ended, but another thread's entry does. Returns
 * -1 if all have ended.
 */
pid_t snapshot_living_thread(pid_t pid);

static inline bool snapshot_is_stopped(char state)
{
    return state == 'T' || state == 't';
}

/* Opens the process's descriptor `fd` if that is a snapshot. Returns -ENOENT if it is not. */
int snapshot_open(pid_t pid, int fd);
