/* The snapshot's file and its blocks. The file grows by chunks, so that blocks never move. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "common/host/cluster.h"
#include "common/snapshot/snapshot.h"
#include "common/util/sys.h"

#define PRIVATE_PAGES (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

enum {
    CHUNK_UNIT = 65536 / SNAPSHOT_LINE /* in lines: a multiple of every page size */
};

struct free_block {
    struct snapshot_block block;
    uint32_t next; /* the id of another of its size, or 0 */
};

static size_t bytes_of(uint64_t lines)
{
    return (size_t)lines * SNAPSHOT_LINE;
}

static uint64_t inode_of(const char *path)
{
    struct stat file;

    return stat(path, &file) ? 0 : file.st_ino;
}

/* Only /proc leads to the file, and that only for those who could trace the process. */
static void open_file(struct snapshot *snapshot)
{
    struct stat file;

    snapshot->fd = memfd_create(SNAPSHOT_FILE_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (snapshot->fd < 0 || fstat(snapshot->fd, &file) ||
        fcntl(snapshot->fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL)) {
        util_close(&snapshot->fd);
        return;
    }
    snapshot->inode = file.st_ino;
    fchmod(snapshot->fd, S_IRUSR);
    fcntl(snapshot->fd, F_SETLK,
          &(struct flock){.l_type = F_WRLCK,
                          .l_start = SNAPSHOT_LOCK_BASE + snapshot->fd,
                          .l_len = (off_t)inode_of("/proc/self/ns/net") + 1});
}

/* The program may have closed the descriptor, and opened a file of its own under that number. */
static bool has_file(const struct snapshot *snapshot)
{
    struct stat file;

    return snapshot->fd >= 0 && !fstat(snapshot->fd, &file) && file.st_ino == snapshot->inode &&
           fcntl(snapshot->fd, F_GET_SEALS) > 0;
}

static void *map_more_of_file(const struct snapshot *snapshot, uint32_t first, uint32_t lines)
{
    size_t size = bytes_of(first) + bytes_of(lines);
    struct rlimit limit;

    /* Growing the file past the limit would kill the program with SIGXFSZ. */
    if ((snapshot->header && snapshot->header->incomplete) || !has_file(snapshot) ||
        (!getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur < size) ||
        ftruncate(snapshot->fd, (off_t)size))
        return MAP_FAILED;
    return mmap(NULL, bytes_of(lines), PROT_READ | PROT_WRITE, MAP_SHARED, snapshot->fd,
                (off_t)bytes_of(first));
}

static void *line_at(const struct snapshot *snapshot, uint32_t id)
{
    const struct snapshot_chunk *chunk = &snapshot->chunks[snapshot->chunk_count - 1];

    while (chunk->first > id)
        chunk--;
    return chunk->memory + bytes_of(id - chunk->first);
}

/* Cuts a block from the last chunk, which has room for it. */
static struct snapshot_block *cut(struct snapshot *snapshot, uint32_t lines)
{
    struct snapshot_block *block = line_at(snapshot, snapshot->next);

    block->id = snapshot->next;
    block->lines = lines;
    snapshot->next += lines;
    if (!snapshot->header->incomplete)
        __atomic_store_n(&snapshot->header->lines, snapshot->next, __ATOMIC_RELEASE);
    return block;
}

static uint32_t end_of_chunks(const struct snapshot *snapshot)
{
    const struct snapshot_chunk *end = snapshot->chunks + snapshot->chunk_count;

    return snapshot->chunk_count ? end[-1].first + end[-1].lines : 0;
}

static void write_header(struct snapshot *snapshot)
{
    *snapshot->header = (struct snapshot_header){
        .version = SNAPSHOT_VERSION,
        .lines = snapshot->next = 1,
        .writer = (uint8_t)snapshot->writer,
        .cluster_host = (uint16_t)host_cluster_self(),
        .net_namespace = inode_of("/proc/self/ns/net"),
        .pid_namespace = inode_of("/proc/self/ns/pid"),
    };
    __atomic_store_n(&snapshot->header->magic, SNAPSHOT_MAGIC, __ATOMIC_RELEASE);
}

static bool add_chunk(struct snapshot *snapshot, uint32_t needed)
{
    uint32_t first = end_of_chunks(snapshot);
    uint64_t lines = util_align(UTIL_MAX(needed + 1, first / 2), CHUNK_UNIT);

    if (snapshot->chunk_count == SNAPSHOT_MAX_CHUNKS || first + lines > UINT32_MAX)
        return false;
    if (!first && snapshot->fd < 0)
        open_file(snapshot);
    char *memory = map_more_of_file(snapshot, first, (uint32_t)lines);
    bool shared = memory != MAP_FAILED;
    if (!shared)
        memory = mmap(NULL, bytes_of(lines), PROT_READ | PROT_WRITE, PRIVATE_PAGES, -1, 0);
    if (memory == MAP_FAILED)
        return false;
    if (snapshot->next < first) /* the rest of the last chunk stays free */
        cut(snapshot, first - snapshot->next);
    snapshot->chunks[snapshot->chunk_count++] =
        (struct snapshot_chunk){memory, first, (uint32_t)lines};
    if (!first) {
        snapshot->header = (struct snapshot_header *)memory;
        write_header(snapshot);
    }
    if (!shared)
        snapshot->header->incomplete = true;
    return true;
}

static struct snapshot_block *take(struct snapshot *snapshot, uint32_t lines)
{
    struct free_block *used = util_table_remove(&snapshot->free_blocks, lines);

    if (used) {
        if (used->next)
            util_table_put(&snapshot->free_blocks, lines, line_at(snapshot, used->next));
        return &used->block;
    }
    if (end_of_chunks(snapshot) - snapshot->next < lines && !add_chunk(snapshot, lines))
        return NULL;
    return cut(snapshot, lines);
}

/* The `extra` bytes behind the object itself are not cleared. */
static void *add(struct snapshot *snapshot, enum snapshot_kind kind, size_t size, size_t extra)
{
    UTIL_HOLD_CANCELLATION;
    int saved = errno;

    pthread_mutex_lock(&snapshot->lock);
    struct snapshot_block *block =
        take(snapshot, (uint32_t)(util_align(size + extra, SNAPSHOT_LINE) / SNAPSHOT_LINE));
    if (block) {
        memset(block + 1, 0, size - sizeof(*block));
        block->kind = kind;
        __atomic_fetch_add(&block->serial, 1, __ATOMIC_ACQ_REL);
    } else if (snapshot->header) {
        snapshot->header->incomplete = true;
    }
    pthread_mutex_unlock(&snapshot->lock);
    errno = saved;
    return block;
}

#define ADD(snapshot, kind, member) \
    (add(snapshot, kind, sizeof((snapshot)->spare.member), 0) ?: &(snapshot)->spare.member)

struct snapshot_port *snapshot_add_port(struct snapshot *snapshot)
{
    return ADD(snapshot, SNAPSHOT_PORT, port);
}

struct snapshot_channel *snapshot_add_channel(struct snapshot *snapshot,
                                              enum snapshot_channel_type type, int fd)
{
    struct snapshot_channel *channel = ADD(snapshot, SNAPSHOT_CHANNEL, channel);

    channel->type = (uint8_t)type;
    channel->fd = fd;
    return channel;
}

struct snapshot_cq *snapshot_add_cq(struct snapshot *snapshot)
{
    return ADD(snapshot, SNAPSHOT_CQ, cq);
}

struct snapshot_srq *snapshot_add_srq(struct snapshot *snapshot)
{
    return ADD(snapshot, SNAPSHOT_SRQ, srq);
}

struct snapshot_cm_id *snapshot_add_cm_id(struct snapshot *snapshot)
{
    return ADD(snapshot, SNAPSHOT_CM_ID, cm_id);
}

struct snapshot_qp *snapshot_add_qp(struct snapshot *snapshot, uint32_t max_send_wr)
{
    uint32_t slots = util_power_of_two(max_send_wr);
    struct snapshot_qp *qp = add(snapshot, SNAPSHOT_QP, sizeof(*qp), slots * sizeof(*qp->requests));

    if (qp) {
        qp->mask = slots - 1;
        qp->sq.size = max_send_wr;
    }
    return qp;
}

void snapshot_remove(struct snapshot *snapshot, struct snapshot_block *block)
{
    int saved = errno;

    if (!block->id) /* the spare, or one from before a fork */
        return;
    pthread_mutex_lock(&snapshot->lock);
    const struct snapshot_block *next = util_table_get(&snapshot->free_blocks, block->lines);

    __atomic_fetch_add(&block->serial, 1, __ATOMIC_ACQ_REL);
    block->kind = SNAPSHOT_FREE;
    ((struct free_block *)block)->next = next ? next->id : 0;
    util_table_put(&snapshot->free_blocks, block->lines, block);
    pthread_mutex_unlock(&snapshot->lock);
    errno = saved;
}

void snapshot_add_verdict(struct snapshot *snapshot, struct snapshot_qp *qp, unsigned cause,
                          const char *text)
{
    struct snapshot_verdict *verdict =
        qp->delivery.verdict ? NULL : add(snapshot, SNAPSHOT_VERDICT, sizeof(*verdict), 0);

    if (!verdict)
        return;
    verdict->cause = (uint8_t)cause;
    snprintf(verdict->text, sizeof(verdict->text), "%s", text);
    __atomic_store_n(&qp->delivery.verdict, verdict->block.id, __ATOMIC_RELEASE);
}

void snapshot_remove_verdict(struct snapshot *snapshot, struct snapshot_qp *qp)
{
    pthread_mutex_lock(&snapshot->lock);
    struct snapshot_block *block = line_at(snapshot, qp->delivery.verdict);
    pthread_mutex_unlock(&snapshot->lock);
    qp->delivery.verdict = 0;
    snapshot_remove(snapshot, block);
}

void snapshot_forked(struct snapshot *snapshot)
{
    int saved = errno;

    for (unsigned i = 0; i < snapshot->chunk_count; i++)
        (void)mmap(snapshot->chunks[i].memory, bytes_of(snapshot->chunks[i].lines),
                   PROT_READ | PROT_WRITE, PRIVATE_PAGES | MAP_FIXED, -1, 0);
    if (has_file(snapshot))
        util_close(&snapshot->fd);
    /* Another thread may have been changing the table. */
    if (!pthread_mutex_trylock(&snapshot->lock))
        util_table_clear(&snapshot->free_blocks);
    *snapshot = (struct snapshot)SNAPSHOT_INITIALIZER(snapshot->writer);
    errno = saved;
}

void snapshot_set_state(struct snapshot_qp *qp, enum ibv_qp_state state, uint64_t now)
{
    if (state == qp->state && qp->state_time)
        return;
    if (state == IBV_QPS_RESET) {
        qp->path = (struct snapshot_path){0};
        qp->failure = (struct snapshot_failure){0};
        qp->ready_time = 0;
    } else if ((state == IBV_QPS_RTR || state == IBV_QPS_RTS) && !qp->ready_time) {
        qp->ready_time = now;
    }
    qp->state_time = now;
    qp->state = (uint8_t)state;
}

void snapshot_set_attributes(struct snapshot_qp *qp, const struct ibv_qp_attr *attr, int mask)
{
    struct snapshot_path *path = &qp->path;

    if (mask & IBV_QP_AV) {
        path->peer = in6addr_any;
        if (attr->ah_attr.is_global)
            memcpy(&path->peer, &attr->ah_attr.grh.dgid, sizeof(path->peer));
        path->dlid = attr->ah_attr.is_global ? 0 : attr->ah_attr.dlid;
        path->sgid_index = attr->ah_attr.grh.sgid_index;
    }
    if (mask & IBV_QP_DEST_QPN)
        path->peer_qp = attr->dest_qp_num;
    if (mask & IBV_QP_SQ_PSN)
        path->sq_psn = attr->sq_psn & 0xffffff;
    if (mask & IBV_QP_RQ_PSN)
        path->rq_psn = attr->rq_psn & 0xffffff;
    if (mask & IBV_QP_PATH_MTU)
        path->mtu = (uint16_t)(128U << (attr->path_mtu & 7));
    if (mask & IBV_QP_TIMEOUT)
        path->timeout = attr->timeout;
    if (mask & IBV_QP_RETRY_CNT)
        path->retry_cnt = attr->retry_cnt;
    if (mask & IBV_QP_RNR_RETRY)
        path->rnr_retry = attr->rnr_retry;
    if (mask & IBV_QP_MAX_QP_RD_ATOMIC)
        path->max_rd_atomic = attr->max_rd_atomic;
    if (mask & IBV_QP_MAX_DEST_RD_ATOMIC)
        path->max_dest_rd_atomic = attr->max_dest_rd_atomic;
}

void snapshot_set_failure(struct snapshot_qp *qp, struct snapshot_failure failure)
{
    uint64_t time = failure.time;

    if (qp->failure.time)
        return;
    failure.time = 0;
    qp->failure = failure;
    __atomic_store_n(&qp->failure.time, time, __ATOMIC_RELEASE);
}

void snapshot_set_port_down(struct snapshot_port *port, bool down, uint64_t now)
{
    if (down != port->down)
        *(down ? &port->down_time : &port->up_time) = now;
    port->down = down;
}
