#include "storage/iser/copy.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/replace.h"
#include "storage/iser/holes.h"
#include "storage/iser/initiator/session.h"
#include "storage/scsi/lock.h"

#define PIECES 4 /* with the queues, they fit the usual 8 MiB of locked memory */
#define PIECE_MAX (1U << 20)
#define GRANULE 4096 /* the shortest run of zeros that becomes a hole */

/* A part of a piece, and the command that moves it. */
struct extent {
    struct verbena_iser_command *command;
    uint8_t *bytes;
    uint64_t offset;
    uint32_t length;
    bool unmaps;
};

struct piece {
    struct extent extents[PIECE_MAX / GRANULE];
    unsigned count; /* of those in flight */
};

struct end {
    const struct iser_copy_end *given;
    struct verbena_iser_lun_info info; /* of a file, only the size */
    struct piece *pieces;              /* PIECES of them */
    int fd;
    bool inherited; /* it is standard input or output, so closing it would not unlock it */
    struct iser_span span;
};

struct run {
    struct iser_copy *copy;
    struct end from, to;
    struct util_replacement replacement; /* for a regular file that is written */
    bool unmaps; /* the destination takes WRITE SAME with UNMAP, as far as we know */
    uint8_t *memory;
    uint32_t piece;
    uint64_t offsets[PIECES], next; /* of the pieces in flight, and of the one after them */
};

static bool fail(struct run *run, const char *format, ...) UTIL_PRINTF(2, 3);

static bool fail(struct run *run, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    iser_reason_format(run->copy->error, sizeof(run->copy->error), format, arguments);
    va_end(arguments);
    return false;
}

static bool fail_at(struct run *run, const struct end *end)
{
    const struct iser_copy_end *given = end->given;

    return fail(run, "cannot %s %s: %s", end == &run->from ? "read" : "write", given->name,
                given->session ? verbena_iser_error(given->session) : strerror(errno));
}

/* Opening */

static bool open_lun(struct run *run, struct end *end)
{
    const struct iser_copy_end *given = end->given;

    if (verbena_iser_lun_info(given->session, given->lun, &end->info, sizeof(end->info)))
        return fail_at(run, end);
    if (!end->info.block_size)
        return fail(run, "%s is not a disk, but a device of type 0x%02x", given->name,
                    end->info.device_type);
    if (end == &run->to && end->info.read_only)
        return fail(run, "cannot write %s: it is read-only (write-protected)", given->name);
    /* If the memory cannot be locked, smaller buffers that can are used instead. */
    verbena_iser_register(given->session, run->memory, (size_t)PIECES * PIECE_MAX);
    run->piece = UTIL_MIN(run->piece, iser_transfer_size(&end->info));
    return true;
}

/* Locks a file or block device until the copy ends. `path` is NULL for standard input or output. */
static bool lock(struct run *run, struct end *end, const char *path)
{
    bool writes = end == &run->to;
    struct stat status;

    if (fstat(end->fd, &status))
        return fail_at(run, end);
    if (!S_ISREG(status.st_mode) && !S_ISBLK(status.st_mode))
        return true;
    end->inherited = !path;
    return !scsi_image_lock(end->fd, path, writes) ||
           fail(run,
                "cannot %s %s: it is locked, because it is being served, copied, or used by a "
                "program such as QEMU",
                writes ? "write" : "read", end->given->name);
}

static bool measure(struct end *end)
{
    off_t size = lseek(end->fd, 0, SEEK_END);

    end->info.size = (uint64_t)size;
    return size >= 0 && lseek(end->fd, 0, SEEK_SET) == 0;
}

static bool open_source(struct run *run, struct end *end)
{
    const char *name = end->given->name;
    struct stat status;

    end->fd = strcmp(name, "-") ? open(name, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : dup(STDIN_FILENO);
    if (end->fd < 0 || fstat(end->fd, &status))
        return fail_at(run, end);
    if (!S_ISREG(status.st_mode) && !S_ISBLK(status.st_mode))
        return fail(
            run, "cannot read %s: only a regular file or a block device has a size to check", name);
    return lock(run, end, strcmp(name, "-") ? name : NULL) && (measure(end) || fail_at(run, end));
}

static bool open_replacement(struct run *run, struct end *end)
{
    /* Without group bits, the entries of a default ACL are masked too. */
    mode_t mode = run->replacement.old >= 0 ? 0600 : 0666;

    end->fd = util_replacement_open(&run->replacement, end->given->name, mode);
    if (end->fd < 0)
        return fail(run, "cannot write %s: cannot make a file in its folder: %s", end->given->name,
                    strerror(-end->fd));
    scsi_image_lock(end->fd, NULL, true);
    return !ftruncate(end->fd, (off_t)run->copy->size) || fail_at(run, end);
}

/* A name such as /dev/stdout means the open file, which may be appending, and not a new one. */
static bool is_standard_output(const char *name)
{
    struct stat named, output;

    return !strcmp(name, "-") ||
           (!stat(name, &named) && S_ISREG(named.st_mode) && !fstat(STDOUT_FILENO, &output) &&
            named.st_dev == output.st_dev && named.st_ino == output.st_ino);
}

static bool open_destination(struct run *run, struct end *end)
{
    const char *name = end->given->name;
    struct stat status;

    end->info.size = UINT64_MAX;
    if (is_standard_output(name))
        return (end->fd = dup(STDOUT_FILENO)) >= 0 ? lock(run, end, NULL) : fail_at(run, end);
    end->fd = open(name, O_WRONLY | O_EXCL | O_CLOEXEC); /* O_EXCL refuses a mounted device */
    if (end->fd < 0 && errno == ENOENT && *name) {
        /* Such as a link to a disk that is unplugged, or into a file system that is not mounted. */
        if (!lstat(name, &status))
            return fail(run, "cannot write %s: it is a link to something that does not exist",
                        name);
        return open_replacement(run, end);
    }
    if (end->fd < 0 || fstat(end->fd, &status))
        return fail_at(run, end);
    if (!lock(run, end, name))
        return false;
    if (!S_ISREG(status.st_mode))
        return !S_ISBLK(status.st_mode) || measure(end) || fail_at(run, end);
    run->replacement.old = end->fd;
    return open_replacement(run, end);
}

static bool open_ends(struct run *run)
{
    struct iser_copy *copy = run->copy;

    if (!(copy->from.session ? open_lun : open_source)(run, &run->from))
        return false;
    copy->size = run->from.info.size;
    if (!(copy->to.session ? open_lun : open_destination)(run, &run->to))
        return false;
    run->unmaps = run->to.info.unmapped_reads_zeros;
    if (run->to.info.size < copy->size)
        return fail(run, "%s is too small: it holds %" PRIu64 " bytes, and %s has %" PRIu64,
                    copy->to.name, run->to.info.size, copy->from.name, copy->size);
    uint32_t from = UTIL_MAX(run->from.info.block_size, 1),
             to = UTIL_MAX(run->to.info.block_size, 1);
    run->piece -= run->piece % UTIL_MAX(from, to);
    if (!run->piece || run->piece % from || run->piece % to)
        return fail(run, "blocks of %u bytes cannot be copied to blocks of %u", from, to);
    return true;
}

/* Moving the pieces */

static uint8_t *bytes_of(const struct run *run, uint64_t index)
{
    return run->memory + index % PIECES * PIECE_MAX;
}

static uint64_t offset_of(const struct run *run, uint64_t index)
{
    return run->offsets[index % PIECES];
}

static uint32_t length_of(const struct run *run, uint64_t index)
{
    return (uint32_t)UTIL_MIN(run->copy->size - offset_of(run, index), run->piece);
}

static bool all_zeros(const uint8_t *bytes, uint32_t length)
{
    return !bytes[0] && !memcmp(bytes, bytes + 1, length - 1);
}

static struct extent *add_extent(struct end *end, uint64_t index)
{
    struct piece *piece = &end->pieces[index % PIECES];
    struct extent *extent = &piece->extents[piece->count];

    if (!extent->command && !(extent->command = verbena_iser_command_new(end->given->session)))
        return NULL;
    piece->count++;
    return extent;
}

/* WRITE SAME, unlike UNMAP, is no hint: what it does not unmap, it fills with zeros. */
static int set_unmap(struct run *run, const struct extent *extent)
{
    uint32_t block_size = run->to.info.block_size;
    uint8_t cdb[SCSI_CDB_MAX] = {SCSI_WRITE_SAME_16, SCSI_SAME_UNMAP};

    wire_put64(cdb + 2, extent->offset / block_size);
    wire_put32(cdb + 10, extent->length / block_size);
    return verbena_iser_command_set(extent->command, run->to.given->lun, cdb, sizeof(cdb),
                                    VERBENA_ISER_TO_TARGET, extent->bytes, block_size);
}

/* Starts a command for `length` bytes from byte `at` of a piece. */
static bool start(struct run *run, struct end *end, uint64_t index, uint32_t at, uint32_t length,
                  bool unmaps)
{
    struct extent *extent = add_extent(end, index);

    if (!extent)
        return fail_at(run, end);
    *extent = (struct extent){extent->command, bytes_of(run, index) + at,
                              offset_of(run, index) + at, length, unmaps};
    int error = unmaps ? set_unmap(run, extent)
                       : iser_command_set_transfer(extent->command, end->given->lun,
                                                   end == &run->to, end->info.block_size,
                                                   extent->bytes, length, extent->offset);
    return (!error && !verbena_iser_submit(extent->command, NULL, NULL)) || fail_at(run, end);
}

/* The length of the run of zero granules, or of other granules, that starts at `bytes`. */
static uint32_t run_length(const uint8_t *bytes, uint32_t left, uint32_t granule, bool *zeros)
{
    uint32_t length = UTIL_MIN(left, granule);

    *zeros = all_zeros(bytes, length);
    while (length < left && all_zeros(bytes + length, UTIL_MIN(left - length, granule)) == *zeros)
        length += UTIL_MIN(left - length, granule);
    return length;
}

static uint32_t granule_of(const struct end *end)
{
    uint32_t block_size = UTIL_MAX(end->info.block_size, 1);

    return (GRANULE + block_size - 1) / block_size * block_size;
}

/* For a thin LUN that cannot unmap for us: writes zeros only where it holds something else. */
static bool clear_by_writing(struct run *run, uint8_t *bytes, uint32_t length, uint64_t offset)
{
    const struct iser_copy_end *to = run->to.given;
    int error = verbena_iser_read(to->session, to->lun, bytes, length, offset);
    bool zeros;

    for (uint32_t at = 0, count; !error && at < length; at += count) {
        count = run_length(bytes + at, length - at, granule_of(&run->to), &zeros);
        if (!zeros)
            error = verbena_iser_write(to->session, to->lun, memset(bytes + at, 0, count), count,
                                       offset + at);
    }
    return !error || fail_at(run, &run->to);
}

static bool finish_extent(struct run *run, struct end *end, const struct extent *extent)
{
    struct verbena_iser_command *command = extent->command;
    int error = iser_session_await(command->session, command);

    if (extent->unmaps &&
        SCSI_SENSE_KEY(verbena_iser_sense(command, NULL, NULL)) == SCSI_KEY_ILLEGAL_REQUEST) {
        run->unmaps = false;
        return clear_by_writing(run, extent->bytes, extent->length, extent->offset);
    }
    if (error)
        iser_command_explain(command); /* a later command may have failed too */
    return (!error && (extent->unmaps || !iser_command_check_whole(command))) || fail_at(run, end);
}

static bool finish(struct run *run, struct end *end, uint64_t index)
{
    struct piece *piece = &end->pieces[index % PIECES];

    for (unsigned i = 0; i < piece->count; i++)
        if (!finish_extent(run, end, &piece->extents[i]))
            return false;
    piece->count = 0;
    return true;
}

static bool begin_read(struct run *run, uint64_t index)
{
    uint32_t length = length_of(run, index);

    if (run->from.given->session)
        return start(run, &run->from, index, 0, length, false);
    for (uint32_t done = 0; done < length;) {
        ssize_t count = pread(run->from.fd, bytes_of(run, index) + done, length - done,
                              (off_t)(offset_of(run, index) + done));

        if (count < 0)
            return fail_at(run, &run->from);
        if (count == 0)
            return fail(run, "cannot read %s: it has become shorter", run->from.given->name);
        done += (uint32_t)count;
    }
    return true;
}

/* A source that ends inside a block leaves the rest of that block as it was. */
static bool complete_block(struct run *run, uint64_t index, uint32_t *length)
{
    const struct iser_copy_end *to = run->to.given;
    uint32_t size = run->to.info.block_size, part = *length % size;
    uint8_t *block = malloc(size);

    if (!block)
        return fail(run, "out of memory");
    int error = verbena_iser_read(to->session, to->lun, block, size, run->copy->size - part);
    if (!error)
        memcpy(bytes_of(run, index) + *length, block + part, size - part);
    free(block);
    *length += size - part;
    return !error || fail_at(run, &run->to);
}

static bool write_run(struct run *run, uint64_t index, uint32_t at, uint32_t length, bool hole)
{
    uint8_t *bytes = bytes_of(run, index) + at;
    struct end *to = &run->to;

    if (to->given->session)
        return hole && !run->unmaps
                   ? clear_by_writing(run, bytes, length, offset_of(run, index) + at)
                   : start(run, to, index, at, length, hole);
    if (hole)
        return lseek(to->fd, length, SEEK_CUR) >= 0 || fail_at(run, to);
    for (uint32_t done = 0; done < length;) {
        ssize_t count = write(to->fd, bytes + done, length - done);

        if (count < 0)
            return fail_at(run, to);
        done += (uint32_t)count;
    }
    return true;
}

static bool begin_write(struct run *run, uint64_t index)
{
    uint32_t length = length_of(run, index);
    const struct end *to = &run->to;
    bool replaces = *run->replacement.temporary, zeros;

    run->copy->written = !replaces;
    if (to->given->session && length % to->info.block_size && !complete_block(run, index, &length))
        return false;
    if (!replaces && !to->info.thin)
        return write_run(run, index, 0, length, false);
    if (replaces && lseek(to->fd, (off_t)offset_of(run, index), SEEK_SET) < 0)
        return fail_at(run, to);
    for (uint32_t at = 0, count; at < length; at += count) {
        count = run_length(bytes_of(run, index) + at, length - at, granule_of(to), &zeros);
        if (!write_run(run, index, at, count, zeros))
            return false;
    }
    return true;
}

/* Skipping holes */

/* Lowers `*limit` to where this end stops being a hole, which may be `offset` itself. */
static bool limit_to_hole(struct run *run, struct end *end, uint64_t offset, uint64_t *limit)
{
    const struct iser_copy_end *given = end->given;

    if (offset >= end->span.end) {
        if (!given->session)
            end->span = end == &run->from
                            ? iser_file_span(end->fd, offset)
                            : (struct iser_span){UINT64_MAX, *run->replacement.temporary};
        else if (iser_lun_span(given->session, given->lun, &end->info, offset, &end->span))
            return fail_at(run, end);
    }
    *limit = UTIL_MIN(*limit, end->span.hole ? end->span.end : offset);
    return true;
}

/* Moves `next` past the pieces that are holes at both ends. */
static bool skip_holes(struct run *run)
{
    uint64_t limit = run->copy->size;

    if (!limit_to_hole(run, &run->from, run->next, &limit) ||
        (limit > run->next && !limit_to_hole(run, &run->to, run->next, &limit)))
        return false;
    run->next = limit == run->copy->size ? limit : limit - limit % run->piece;
    return true;
}

/* The whole copy */

/* Begins to read a piece and counts it in `*reading`, unless there are holes to skip first. */
static bool take_next(struct run *run, uint64_t *reading)
{
    uint64_t offset = run->next;

    if (!skip_holes(run))
        return false;
    if (run->next > offset)
        return true;
    run->offsets[*reading % PIECES] = offset;
    run->next += length_of(run, *reading);
    return begin_read(run, (*reading)++);
}

/* Pieces go through four steps, in order. Writes keep as many buffers as they can use. */
static bool move_pieces(struct run *run)
{
    struct iser_copy *copy = run->copy;
    uint64_t reading = 0, writing = 0, done = 0;
    unsigned writes = !copy->to.session ? 1 : copy->from.session ? PIECES / 2 : PIECES;

    while (done < reading || run->next < copy->size) {
        bool good, may_read = run->next < copy->size && reading - done < PIECES;

        if (writing < reading && writing - done < writes && (!copy->from.session || !may_read)) {
            good = finish(run, &run->from, writing) && begin_write(run, writing);
            writing++;
        } else {
            good = may_read ? take_next(run, &reading) : finish(run, &run->to, done++);
        }
        if (!good)
            return false;
        uint64_t copied = done < reading ? offset_of(run, done) : run->next;
        if (copy->progress && !copy->progress(copy->context, copied, copy->size))
            return fail(run, "interrupted");
    }
    return true;
}

static bool commit(struct run *run)
{
    struct end *to = &run->to;

    if (to->given->session)
        return !verbena_iser_flush(to->given->session, to->given->lun) || fail_at(run, to);
    if (!*run->replacement.temporary) /* a pipe has nothing to flush */
        return !fsync(to->fd) || errno == EINVAL || errno == EROFS || fail_at(run, to);
    errno = -util_replacement_commit(&run->replacement, to->fd);
    run->copy->written = !*run->replacement.temporary;
    if (errno == EEXIST)
        return fail(run,
                    "cannot write %s: another program has made a file of that name during the copy",
                    to->given->name);
    return !errno || fail_at(run, to);
}

static void close_end(struct run *run, struct end *end)
{
    struct verbena_iser_session *session = end->given->session;

    if (end->inherited)
        scsi_image_unlock(end->fd);
    if (end->fd >= 0)
        close(end->fd);
    if (!session)
        return;
    while (verbena_iser_process(session, -1) > 0)
        ;
    for (unsigned i = 0; i < PIECES; i++)
        for (size_t j = 0; j < UTIL_COUNT(end->pieces[i].extents); j++)
            verbena_iser_command_free(end->pieces[i].extents[j].command);
    verbena_iser_unregister(session, run->memory);
}

bool iser_copy(struct iser_copy *copy)
{
    const size_t size = (size_t)PIECES * PIECE_MAX;
    struct piece *pieces = calloc((size_t)2 * PIECES, sizeof(*pieces));
    struct run run = {
        .copy = copy,
        .from = {.given = &copy->from, .fd = -1},
        .replacement.old = -1,
        .to = {.given = &copy->to, .fd = -1},
        .memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
        .piece = PIECE_MAX,
    };

    if (run.memory == MAP_FAILED || !pieces) {
        if (run.memory != MAP_FAILED)
            munmap(run.memory, size);
        free(pieces);
        return fail(&run, "out of memory");
    }
    run.from.pieces = pieces;
    run.to.pieces = pieces + PIECES;
    bool good = open_ends(&run) && move_pieces(&run) && commit(&run);
    close_end(&run, &run.from);
    close_end(&run, &run.to);
    util_replacement_close(&run.replacement);
    munmap(run.memory, size);
    free(pieces);
    return good;
}

bool iser_copy_log_in(struct iser_copy *copy, const struct iser_client *client,
                      const struct iser_url urls[2])
{
    for (int i = 0; i < 2; i++) {
        struct iser_copy_end *end = i ? &copy->to : &copy->from;

        if (!urls[i].scheme)
            continue;
        *end = (struct iser_copy_end){end->url.text, iser_client_log_in(client, &urls[i]),
                                      urls[i].lun, iser_url_text(&urls[i])};
        if (!end->session)
            return false;
    }
    return true;
}

void iser_copy_log_out(struct iser_copy *copy)
{
    iser_client_log_out(copy->from.session);
    iser_client_log_out(copy->to.session);
}
