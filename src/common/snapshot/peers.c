#include "common/snapshot/peers.h"

#include <dirent.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/host/cluster.h"
#include "common/host/host.h"
#include "common/util/lines.h"
#include "common/util/listeners.h"
#include "common/util/proc.h"
#include "common/util/sys.h"
#include "common/util/table.h"
#include "common/util/text.h"

/* The inode of the first pid namespace, from which every process can be seen. */
#define FIRST_PID_NAMESPACE 0xeffffffcU

enum {
    QUIET_PASSES = 2, /* through /proc/locks, which have found nothing new */
    MOST_PASSES = 6,
};

/* A snapshot that /proc/locks lists. */
struct holder {
    pid_t pid;
    int fd;
    uint64_t net_namespace;
};

struct snapshot_process {
    struct snapshot_view view; /* zeroed if it could not be read */
    uint64_t net_namespace;
    pid_t pid;
    bool stopped;
    bool partial;  /* some of its objects may be missing */
    bool unlisted; /* in /proc/locks, so its peers may be too */
};

enum key_kind {
    QP_BY_NUMBER,
    QP_BY_PEER,
    ID_BY_QP,
    ID_BY_PORTS,
};

struct snapshot_entry {
    uint64_t key;
    uint32_t process, id;
};

static uint64_t key_of(enum key_kind kind, uint32_t value)
{
    return (uint64_t)kind << 32 | value;
}

static uint64_t key_of_ports(uint16_t local, uint16_t peer)
{
    return key_of(ID_BY_PORTS, (uint32_t)local << 16 | peer);
}

pid_t snapshot_living_thread(pid_t pid)
{
    char path[64];
    pid_t thread = -1;
    uint64_t number;

    if (util_process_state(pid, NULL) != 'Z')
        return pid;
    snprintf(path, sizeof(path), "/proc/%d/task", pid);
    DIR *tasks = opendir(path);

    if (!tasks)
        return -1;
    for (const struct dirent *entry; thread < 0 && (entry = readdir(tasks));)
        if (util_text_number(entry->d_name, INT32_MAX, &number) && (pid_t)number != pid)
            thread = (pid_t)number;
    closedir(tasks);
    return thread;
}

int snapshot_open(pid_t pid, int fd)
{
    static const char expected[] = "/memfd:" SNAPSHOT_FILE_NAME " ";
    char path[64], target[sizeof(expected) - 1];

    snprintf(path, sizeof(path), "/proc/%d/fd/%d", pid, fd);
    long length =
        util_syscall(SYS_readlinkat, AT_FDCWD, (long)path, (long)target, sizeof(target), 0);
    if (length < 0)
        return (int)length;
    if (length != sizeof(target) || memcmp(target, expected, sizeof(target)) != 0)
        return -ENOENT;
    return (int)util_syscall(SYS_openat, AT_FDCWD, (long)path,
                             O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0, 0);
}

/* Makes room for one more in an array that doubles, or returns NULL. */
static void *grown(void *array, size_t count, size_t size)
{
    return count & (count - 1) ? array : reallocarray(array, 2 * count + 1, size);
}

static void add_entry(struct snapshot_index *index, uint64_t key, uint32_t id)
{
    struct snapshot_entry *entries = grown(index->entries, index->entry_count, sizeof(*entries));

    index->partial |= !entries;
    if (!entries)
        return;
    index->entries = entries;
    entries[index->entry_count++] =
        (struct snapshot_entry){key, (uint32_t)index->process_count - 1, id};
}

static void add_block(struct snapshot_index *index, const struct snapshot_view *view,
                      const struct snapshot_block *block)
{
    struct snapshot_cm_id id;
    struct snapshot_qp qp;

    if (block->kind == SNAPSHOT_QP && snapshot_read(view, block->id, SNAPSHOT_QP, &qp)) {
        add_entry(index, key_of(QP_BY_NUMBER, qp.number), block->id);
        if (qp.path.peer_qp && qp.state != IBV_QPS_ERR)
            add_entry(index, key_of(QP_BY_PEER, qp.path.peer_qp), block->id);
    }
    if (block->kind != SNAPSHOT_CM_ID || !snapshot_read(view, block->id, SNAPSHOT_CM_ID, &id))
        return;
    if (id.local_port)
        add_entry(index, key_of_ports(id.local_port, id.peer_port), block->id);
    if (id.qp_number)
        add_entry(index, key_of(ID_BY_QP, id.qp_number), block->id);
}

static bool add_process(struct snapshot_index *index, const struct snapshot_view *view, pid_t pid,
                        uint64_t net_namespace)
{
    struct snapshot_process *processes =
        grown(index->processes, index->process_count, sizeof(*processes));
    struct snapshot_block block = {0};
    int step = -1;

    index->partial |= !processes;
    if (!processes)
        return false;
    index->processes = processes;
    struct snapshot_process *process = &processes[index->process_count++];

    *process =
        (struct snapshot_process){.view = *view,
                                  .net_namespace = net_namespace,
                                  .pid = pid,
                                  .stopped = snapshot_is_stopped(util_process_state(pid, NULL))};
    while (view->memory && (step = snapshot_next(view, &block)) > 0)
        add_block(index, view, &block);
    process->partial = step < 0 || view->header.incomplete;
    return true;
}

static void add_other(struct snapshot_index *index, const struct holder *holder)
{
    int fd = snapshot_open(snapshot_living_thread(holder->pid), holder->fd);
    struct snapshot_view view;

    if (fd == -ENOENT)
        return;
    if (fd < 0 || snapshot_view_map(&view, fd))
        add_process(index, &(struct snapshot_view){0}, holder->pid, holder->net_namespace);
    else if (view.header.writer != index->processes->view.header.writer ||
             !add_process(index, &view, holder->pid, holder->net_namespace))
        snapshot_view_close(&view);
    util_close(&fd);
}

/*
 * Adds to `holders`, by pid and descriptor, the snapshots that may be of peers. A line is like
 * "1: POSIX  ADVISORY  WRITE 4321 00:01:77 START END". Returns whether our own was listed.
 */
static bool read_locks(struct snapshot_index *index, struct util_table *holders)
{
    const struct snapshot_process *own = index->processes;
    struct util_lines locks;
    bool listed = false;

    util_lines_open(&locks, "/proc/locks");
    for (char *line; (line = util_lines_next(&locks));) {
        char *rest = strstr(line, " WRITE ");
        pid_t pid = rest ? (pid_t)strtol(rest + strlen(" WRITE "), &rest, 10) : 0;

        if (pid <= 0 || !*rest || !(rest = strchr(rest + 1, ' ')))
            continue;
        uint64_t start = strtoull(rest, &rest, 10), end = strtoull(rest, NULL, 10);
        if (start >> 32 != SNAPSHOT_MAGIC)
            continue;
        struct holder holder = {pid, (int)(start & INT32_MAX), end - start};

        listed |= pid == own->pid;
        if (pid != own->pid &&
            (holder.net_namespace == own->net_namespace || own->view.header.cluster_host) &&
            !util_table_put_copy(holders, (uint64_t)pid << 32 | (uint32_t)holder.fd, &holder,
                                 sizeof(holder)))
            index->partial = true;
    }
    util_close(&locks.fd);
    return listed;
}

/*
 * Each read of /proc/locks resumes at a line's number, so it skips a line if any process drops a
 * lock in between. A skipped peer would be taken for gone, so it is read until it has no more.
 */
static void add_others(struct snapshot_index *index)
{
    struct util_table holders = {0};
    bool listed = false;

    for (int pass = 0, quiet = 0; pass < MOST_PASSES && quiet < QUIET_PASSES; pass++) {
        uint32_t known = holders.count;

        listed |= read_locks(index, &holders);
        quiet = holders.count == known ? quiet + 1 : 0;
    }
    /* A process that opens and closes its own file loses the lock on it. */
    index->processes->unlisted = !listed;
    util_table_for_each (slot, &holders)
        add_other(index, slot->value);
    util_table_free_all(&holders);
}

static int compare_entries(const void *first, const void *second)
{
    const struct snapshot_entry *a = first, *b = second;

    return (a->key > b->key) - (a->key < b->key);
}

void snapshot_index_load(struct snapshot_index *index, const struct snapshot_view *view, pid_t pid,
                         bool others)
{
    *index = (struct snapshot_index){.partial = !others};
    if (add_process(index, view, pid, view->header.net_namespace) && others)
        add_others(index);
    if (index->entries)
        qsort(index->entries, index->entry_count, sizeof(*index->entries), compare_entries);
}

void snapshot_index_free(struct snapshot_index *index)
{
    for (size_t i = 1; i < index->process_count; i++)
        snapshot_view_close(&index->processes[i].view);
    free(index->processes);
    free(index->entries);
    *index = (struct snapshot_index){0};
}

static const struct snapshot_header *own_header(const struct snapshot_peers *peers)
{
    return &peers->own->view.header;
}

static bool is_in_sight(const struct snapshot_peers *peers, const struct snapshot_process *process)
{
    const struct snapshot_header *own = own_header(peers), *other = &process->view.header;

    return process->net_namespace == peers->own->net_namespace ||
           (own->cluster_host && other->cluster_host && own->pid_namespace == other->pid_namespace);
}

bool snapshot_peers_of(struct snapshot_peers *peers, struct snapshot_index *index,
                       const struct snapshot_view *view, pid_t pid)
{
    const struct snapshot_process *all = index->processes, *own = NULL;

    *peers = (struct snapshot_peers){0};
    for (size_t i = 0; i < index->process_count && !own; i++)
        if (all[i].pid == pid && all[i].view.header.writer == view->header.writer)
            own = &all[i];
    /* Only an index that was loaded for a cluster has other hosts. */
    if (!own || (own->view.header.cluster_host && !all->view.header.cluster_host))
        return false;
    *peers = (struct snapshot_peers){index, own, index->partial || own->unlisted};
    for (size_t i = 0; i < index->process_count; i++)
        peers->partial |= all[i].partial && is_in_sight(peers, &all[i]);
    return true;
}

static size_t first_with(const struct snapshot_index *index, uint64_t key)
{
    size_t low = 0, high = index->entry_count;

    while (low < high) {
        size_t middle = low + (high - low) / 2;

        if (index->entries[middle].key < key)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static const struct snapshot_process *process_of(const struct snapshot_peers *peers, size_t entry)
{
    return &peers->index->processes[peers->index->entries[entry].process];
}

/* Moves `entry` on to one with that key that is in sight. Returns false if there is no more. */
static bool seek(const struct snapshot_peers *peers, uint64_t key, size_t *entry)
{
    const struct snapshot_index *index = peers->index;

    for (; *entry < index->entry_count && index->entries[*entry].key == key; ++*entry)
        if (is_in_sight(peers, process_of(peers, *entry)))
            return true;
    return false;
}

#define for_each_entry(i, peers, wanted) \
    for (size_t(i) = first_with((peers)->index, wanted); seek(peers, wanted, &(i)); (i)++)

/* As in a pod, a process may share our network and not our pids. Its sockets still show. */
static bool has_hidden(const struct snapshot_peers *peers)
{
    struct snapshot_index *index = peers->index;
    struct util_unix_name *names = NULL;

    if (own_header(peers)->pid_namespace == FIRST_PID_NAMESPACE)
        return false;
    if (index->has_looked_for_hidden)
        return index->has_found_hidden;
    int count = util_unix_listeners("verbena-counters-", &names);

    index->has_looked_for_hidden = true;
    for (int i = 0; i < count && !index->has_found_hidden; i++) {
        int fd = util_unix_connect(SOCK_SEQPACKET, &names[i]);
        struct ucred peer;

        index->has_found_hidden =
            fd >= 0 &&
            !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)}) &&
            !peer.pid;
        util_close(&fd);
    }
    free(names);
    return index->has_found_hidden;
}

/* The host of our cluster that has the address, or 0. */
static unsigned cluster_host_at(const struct snapshot_peers *peers, const struct in6_addr *address)
{
    struct host_cluster_port port = {address->s6_addr[15], address->s6_addr[14]};
    struct in6_addr expected = host_cluster_address(port);

    return own_header(peers)->cluster_host && port.rail < HOST_CLUSTER_MAX_RAILS &&
                   util_address_equal(address, &expected)
               ? port.host
               : 0;
}

static bool is_on_host(const struct snapshot_peers *peers, size_t entry, unsigned cluster_host)
{
    const struct snapshot_header *header = &process_of(peers, entry)->view.header;

    return cluster_host ? header->cluster_host == cluster_host
                        : header->net_namespace == own_header(peers)->net_namespace;
}

static bool read_peer(const struct snapshot_peers *peers, size_t entry, struct snapshot_peer *peer)
{
    const struct snapshot_process *process = process_of(peers, entry);
    struct snapshot_srq srq;

    if (!snapshot_read(&process->view, peers->index->entries[entry].id, SNAPSHOT_QP, &peer->qp) ||
        key_of(QP_BY_NUMBER, peer->qp.number) != peers->index->entries[entry].key)
        return false;
    snapshot_read(&process->view, peer->qp.port, SNAPSHOT_PORT, &peer->port);
    peer->rq =
        snapshot_read(&process->view, peer->qp.srq, SNAPSHOT_SRQ, &srq) ? srq.rq : peer->qp.rq;
    peer->pid = process->pid;
    peer->stopped = process->stopped;
    return true;
}

static bool is_address(const struct in6_addr *a, const struct in6_addr *b)
{
    return !IN6_IS_ADDR_UNSPECIFIED(a) && util_address_equal(a, b);
}

/* How sure it is that a QP with the right number is the peer: 0 if it is not. */
static int likeness(const struct snapshot_peers *peers, size_t entry, const struct snapshot_qp *qp,
                    const struct snapshot_port *port, const struct snapshot_peer *peer)
{
    const struct snapshot_path *ours = &qp->path, *theirs = &peer->qp.path;
    bool on_its_host = is_on_host(peers, entry, cluster_host_at(peers, &ours->peer));
    bool has_address =
        is_address(&ours->peer, &theirs->local) || is_address(&ours->peer, &peer->port.address) ||
        (port->transport == SNAPSHOT_INFINIBAND && ours->dlid && ours->dlid == peer->port.lid);

    if (on_its_host && has_address)
        return 3;
    if (theirs->peer_qp == qp->number && is_address(&theirs->peer, &ours->local))
        return 2;
    /* Each adapter has its own numbers, but Verbena's devices share their host's. */
    if (own_header(peers)->writer == SNAPSHOT_BY_LAYER)
        return on_its_host && peer->local && !strcmp(port->device, peer->port.device);
    return on_its_host && (peer->local || cluster_host_at(peers, &ours->peer));
}

static bool find_id(const struct snapshot_peers *peers, const struct snapshot_cm_id *id,
                    uint16_t peer_port, struct snapshot_cm_peer *peer, size_t *entry)
{
    unsigned cluster_host = cluster_host_at(peers, &id->peer);
    bool in_sight =
        cluster_host || host_is_loopback(&id->peer) || is_address(&id->peer, &id->local);

    for_each_entry (i, peers, key_of_ports(id->peer_port, peer_port)) {
        const struct snapshot_process *process = process_of(peers, i);

        if (!is_on_host(peers, i, cluster_host) ||
            !snapshot_read(&process->view, peers->index->entries[i].id, SNAPSHOT_CM_ID,
                           &peer->id) ||
            (peer_port ? !is_address(&peer->id.peer, &id->local)
                       : peer->id.state != SNAPSHOT_CM_LISTENING) ||
            !(is_address(&peer->id.local, &id->peer) ||
              (in_sight && util_address_covers(&peer->id.local, false, &id->peer))))
            continue;
        snapshot_read(&process->view, peer->id.channel, SNAPSHOT_CHANNEL, &peer->channel);
        peer->pid = process->pid;
        peer->stopped = process->stopped;
        *entry = i;
        return true;
    }
    return false;
}

void snapshot_find_cm_peer(const struct snapshot_peers *peers, const struct snapshot_cm_id *id,
                           struct snapshot_cm_peer *peer)
{
    size_t entry;

    if (!peers->own ||
        !(find_id(peers, id, id->local_port, peer, &entry) || find_id(peers, id, 0, peer, &entry)))
        *peer = (struct snapshot_cm_peer){0};
}

/* On iWARP no QP knows its peer's number, but their ids know each other's ports. */
static bool find_by_ports(const struct snapshot_peers *peers, const struct snapshot_qp *qp,
                          struct snapshot_peer *peer)
{
    struct snapshot_cm_peer other;
    struct snapshot_cm_id id;
    size_t entry;

    for_each_entry (i, peers, key_of(ID_BY_QP, qp->number)) {
        if (process_of(peers, i) != peers->own ||
            !snapshot_read(&peers->own->view, peers->index->entries[i].id, SNAPSHOT_CM_ID, &id) ||
            !find_id(peers, &id, id.local_port, &other, &entry))
            continue;
        for_each_entry (j, peers, key_of(QP_BY_NUMBER, other.id.qp_number))
            if (process_of(peers, j) == process_of(peers, entry) && read_peer(peers, j, peer))
                return true;
    }
    return false;
}

static bool find_by_number(const struct snapshot_peers *peers, const struct snapshot_qp *qp,
                           const struct snapshot_port *port, struct snapshot_peer *peer)
{
    size_t best = 0;
    int most = 0;

    for_each_entry (i, peers, key_of(QP_BY_NUMBER, qp->path.peer_qp)) {
        int score = read_peer(peers, i, peer) ? likeness(peers, i, qp, port, peer) : 0;

        if (score > most) {
            most = score;
            best = i;
        }
    }
    return most && read_peer(peers, best, peer);
}

static void find_connected_to(const struct snapshot_peers *peers, const struct snapshot_qp *qp,
                              struct snapshot_peer *peer)
{
    struct snapshot_qp other;

    for_each_entry (i, peers, key_of(QP_BY_PEER, qp->number)) {
        const struct snapshot_process *process = process_of(peers, i);

        if (snapshot_read(&process->view, peers->index->entries[i].id, SNAPSHOT_QP, &other) &&
            is_address(&other.path.peer, &qp->path.local) &&
            is_address(&other.path.local, &qp->path.peer)) {
            peer->connected_to_us.number = other.number;
            peer->connected_to_us.pid = process->pid;
            return;
        }
    }
}

void snapshot_find_peer(const struct snapshot_peers *peers, const struct snapshot_qp *qp,
                        const struct snapshot_port *port, struct snapshot_peer *peer)
{
    const struct snapshot_path *path = &qp->path;
    bool local = path->peer_is_local || is_address(&path->peer, &path->local) ||
                 is_address(&path->peer, &port->address) ||
                 (port->transport == SNAPSHOT_INFINIBAND && path->dlid && path->dlid == port->lid);
    bool iwarp = port->transport == SNAPSHOT_IWARP;
    bool connected = peers->own && (iwarp || path->peer_qp);

    *peer = (struct snapshot_peer){.local = local};
    if (connected &&
        (iwarp ? find_by_ports(peers, qp, peer) : find_by_number(peers, qp, port, peer))) {
        peer->sight = SNAPSHOT_FOUND;
        return;
    }
    *peer = (struct snapshot_peer){.local = local};
    if (!connected || iwarp || !(local || cluster_host_at(peers, &path->peer)))
        return;
    find_connected_to(peers, qp, peer);
    if (!peers->partial && !has_hidden(peers))
        peer->sight = SNAPSHOT_ABSENT;
}
