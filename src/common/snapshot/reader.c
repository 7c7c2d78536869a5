#include "common/snapshot/reader.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/util/text.h"

enum {
    MAP_TRIES = 4
};

enum snapshot_problem snapshot_view_of(struct snapshot_view *view, const void *memory, size_t size)
{
    const struct snapshot_header *header = &view->header;

    *view = (struct snapshot_view){.memory = memory, .size = size};
    if (size < sizeof(*header))
        return size ? SNAPSHOT_DAMAGED : SNAPSHOT_EMPTY;
    memcpy(&view->header, memory, sizeof(*header));
    if (header->magic != SNAPSHOT_MAGIC)
        return SNAPSHOT_DAMAGED;
    if (header->version != SNAPSHOT_VERSION)
        return SNAPSHOT_OTHER_RELEASE;
    if (!header->lines || header->lines > size / SNAPSHOT_LINE ||
        (header->writer != SNAPSHOT_BY_DEVICE && header->writer != SNAPSHOT_BY_LAYER))
        return SNAPSHOT_DAMAGED;
    return SNAPSHOT_READABLE;
}

static enum snapshot_problem map(struct snapshot_view *view, int fd)
{
    int seals = fcntl(fd, F_GET_SEALS);
    struct stat file;

    /* The seal rules out SIGBUS. */
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &file))
        return SNAPSHOT_DAMAGED;
    if (!file.st_size)
        return SNAPSHOT_EMPTY;
    void *memory = mmap(NULL, (size_t)file.st_size, PROT_READ, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED)
        return SNAPSHOT_DAMAGED;
    enum snapshot_problem problem = snapshot_view_of(view, memory, (size_t)file.st_size);

    view->mapped = true;
    if (problem)
        snapshot_view_close(view);
    return problem;
}

enum snapshot_problem snapshot_view_map(struct snapshot_view *view, int fd)
{
    enum snapshot_problem problem = SNAPSHOT_DAMAGED;

    /* A file that grows meanwhile has more lines than were mapped. */
    for (int i = 0; i < MAP_TRIES && problem == SNAPSHOT_DAMAGED; i++)
        problem = map(view, fd);
    return problem;
}

void snapshot_view_close(struct snapshot_view *view)
{
    if (view->mapped)
        munmap((void *)view->memory, view->size);
    *view = (struct snapshot_view){0};
}

size_t snapshot_size_of(enum snapshot_kind kind)
{
    static const size_t sizes[SNAPSHOT_KINDS] = {
        [SNAPSHOT_FREE] = sizeof(struct snapshot_block),
        [SNAPSHOT_PORT] = sizeof(struct snapshot_port),
        [SNAPSHOT_CHANNEL] = sizeof(struct snapshot_channel),
        [SNAPSHOT_CQ] = sizeof(struct snapshot_cq),
        [SNAPSHOT_SRQ] = sizeof(struct snapshot_srq),
        [SNAPSHOT_QP] = sizeof(struct snapshot_qp),
        [SNAPSHOT_CM_ID] = sizeof(struct snapshot_cm_id),
        [SNAPSHOT_VERDICT] = sizeof(struct snapshot_verdict),
    };

    return sizes[kind];
}

static const struct snapshot_block *block_at(const struct snapshot_view *view, uint32_t id)
{
    return (const struct snapshot_block *)(view->memory + (size_t)id * SNAPSHOT_LINE);
}

static bool is_sound(const struct snapshot_view *view, const struct snapshot_block *block,
                     uint32_t id)
{
    return block->id == id && block->kind < SNAPSHOT_KINDS &&
           block->lines <= view->header.lines - id &&
           (size_t)block->lines * SNAPSHOT_LINE >= snapshot_size_of(block->kind);
}

int snapshot_next(const struct snapshot_view *view, struct snapshot_block *block)
{
    uint32_t id = block->id ? block->id + block->lines : 1;

    if (id == view->header.lines)
        return 0;
    *block = *block_at(view, id);
    if (!is_sound(view, block, id))
        return -1;
    if (!(block->serial & 1))
        block->kind = SNAPSHOT_FREE;
    return 1;
}

static void make_printable(char *text, size_t size)
{
    char raw[sizeof(struct snapshot_verdict)];

    memcpy(raw, text, size);
    util_text_printable(text, size, raw, strnlen(raw, size - 1));
}

/* The indexes of a busy QP were not all copied at the same moment. */
static bool check_qp(struct snapshot_qp *qp)
{
    struct snapshot_sq *sq = &qp->sq;
    uint64_t slots = (uint64_t)qp->mask + 1;

    if (!qp->number || (slots & qp->mask) ||
        sizeof(*qp) + slots * sizeof(*qp->requests) > (uint64_t)qp->block.lines * SNAPSHOT_LINE)
        return false;
    if ((int32_t)(sq->posted - sq->freed) < 0)
        sq->freed = sq->posted;
    if (sq->posted - sq->freed > slots) /* Soft-RoCE frees a slot with no completion */
        sq->freed = sq->posted - (uint32_t)slots;
    if (sq->done - sq->freed > sq->posted - sq->freed)
        sq->done = sq->freed;
    return true;
}

static bool copy_block(const struct snapshot_view *view, uint32_t id, enum snapshot_kind kind,
                       void *copy)
{
    const struct snapshot_block *block = copy;
    size_t size = snapshot_size_of(kind);

    if (!id || id >= view->header.lines || size > (size_t)(view->header.lines - id) * SNAPSHOT_LINE)
        return false;
    const uint32_t *serial = &block_at(view, id)->serial;
    uint32_t before = __atomic_load_n(serial, __ATOMIC_ACQUIRE);

    memcpy(copy, serial, size);
    util_full_fence();
    if (!(before & 1) || __atomic_load_n(serial, __ATOMIC_ACQUIRE) != before ||
        block->kind != kind || !is_sound(view, block, id))
        return false;
    if (kind == SNAPSHOT_PORT) {
        struct snapshot_port *port = copy;

        make_printable(port->device, sizeof(port->device));
    } else if (kind == SNAPSHOT_VERDICT) {
        struct snapshot_verdict *verdict = copy;

        make_printable(verdict->text, sizeof(verdict->text));
    }
    return kind != SNAPSHOT_QP || check_qp(copy);
}

bool snapshot_read(const struct snapshot_view *view, uint32_t id, enum snapshot_kind kind,
                   void *copy)
{
    if (copy_block(view, id, kind, copy))
        return true;
    memset(copy, 0, snapshot_size_of(kind));
    return false;
}

struct snapshot_request snapshot_read_request(const struct snapshot_view *view,
                                              const struct snapshot_qp *qp, uint32_t index)
{
    return ((const struct snapshot_qp *)block_at(view, qp->block.id))->requests[index & qp->mask];
}
