#include "storage/iser/copy.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/random.h"
#include "storage/iser/initiator/session.h"

#define PIECES 4 /* with the queues, they fit the usual 8 MiB of locked memory */
#define PIECE_MAX (1U << 20)

struct end {
    const struct iser_copy_end *given;
    struct verbena_iser_lun_info info; /* of a file, only the size */
    struct verbena_iser_command *commands[PIECES];
    int fd;
    char temporary[PATH_MAX], final[PATH_MAX]; /* for a regular file that is written */
};

struct run {
    struct iser_copy *copy;
    struct end from, to;
    uint8_t *memory;
    uint32_t piece;
};

static bool fail(struct run *run, const char *format, ...) UTIL_PRINTF(2, 3);

static bool fail(struct run *run, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(run->copy->error, sizeof(run->copy->error), format, arguments);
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
    for (unsigned i = 0; i < PIECES; i++)
        if (!(end->commands[i] = verbena_iser_command_new(given->session)))
            return fail_at(run, end);
    /* If the memory cannot be locked, smaller buffers that can are used instead. */
    verbena_iser_register(given->session, run->memory, (size_t)PIECES * PIECE_MAX);
    run->piece = UTIL_MIN(run->piece, iser_transfer_size(&end->info));
    return true;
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
    return measure(end) || fail_at(run, end);
}

/* The length of a path's folder, with its last slash. */
static int folder_length(const char *path)
{
    const char *slash = strrchr(path, '/');

    return slash ? (int)(slash + 1 - path) : 0;
}

/* Opens a new file beside the destination, to take its place at the end. */
static bool open_replacement(struct run *run, struct end *end, const struct stat *old)
{
    const char *name = end->given->name;
    char path[PATH_MAX];

    if (old && !realpath(name, end->final))
        return fail_at(run, end);
    if (!old)
        snprintf(end->final, sizeof(end->final), "%s", name);
    if (snprintf(path, sizeof(path), "%.*s.verbena-%016" PRIx64, folder_length(end->final),
                 end->final, util_random()) >= PATH_MAX) {
        errno = ENAMETOOLONG;
        return fail_at(run, end);
    }
    end->fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, old ? 0600 : 0666);
    if (end->fd < 0)
        return fail(run, "cannot write %s: cannot make a file in its folder: %s", name,
                    strerror(errno));
    memcpy(end->temporary, path, sizeof(path));
    /* Only root may give a file away. */
    if (old && ((fchown(end->fd, old->st_uid, old->st_gid) && errno != EPERM && errno != EINVAL) ||
                fchmod(end->fd, old->st_mode & 0777)))
        return fail_at(run, end);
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
        return (end->fd = dup(STDOUT_FILENO)) >= 0 || fail_at(run, end);
    end->fd = open(name, O_WRONLY | O_EXCL | O_CLOEXEC); /* O_EXCL refuses a mounted device */
    if (end->fd < 0 && errno == ENOENT && *name) {
        /* Such as a link to a disk that is unplugged, or into a file system that is not mounted. */
        if (!lstat(name, &status))
            return fail(run, "cannot write %s: it is a link to something that does not exist",
                        name);
        return open_replacement(run, end, NULL);
    }
    if (end->fd < 0 || fstat(end->fd, &status))
        return fail_at(run, end);
    if (!S_ISREG(status.st_mode))
        return !S_ISBLK(status.st_mode) || measure(end) || fail_at(run, end);
    if (flock(end->fd, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK)
        return fail(run, "cannot write %s: it is locked, probably because it is being served",
                    name);
    close(end->fd);
    end->fd = -1;
    return open_replacement(run, end, &status);
}

static bool open_ends(struct run *run)
{
    struct iser_copy *copy = run->copy;

    if (!(copy->from.session ? open_lun : open_source)(run, &run->from))
        return false;
    copy->size = run->from.info.size;
    if (!(copy->to.session ? open_lun : open_destination)(run, &run->to))
        return false;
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

static uint32_t length_of(const struct run *run, uint64_t index)
{
    return (uint32_t)UTIL_MIN(run->copy->size - index * run->piece, run->piece);
}

static bool start(struct run *run, struct end *end, uint64_t index, uint32_t length)
{
    struct verbena_iser_command *command = end->commands[index % PIECES];

    if (iser_command_set_transfer(command, end->given->lun, end == &run->to, end->info.block_size,
                                  bytes_of(run, index), length, index * run->piece) ||
        verbena_iser_submit(command, NULL, NULL))
        return fail_at(run, end);
    return true;
}

static bool finish(struct run *run, struct end *end, uint64_t index)
{
    struct verbena_iser_command *command = end->commands[index % PIECES];

    if (!command ||
        (!iser_session_await(command->session, command) && !iser_command_check_whole(command)))
        return true;
    return fail_at(run, end);
}

static bool begin_read(struct run *run, uint64_t index)
{
    uint32_t length = length_of(run, index);

    if (run->from.given->session)
        return start(run, &run->from, index, length);
    for (uint32_t done = 0; done < length;) {
        ssize_t count = read(run->from.fd, bytes_of(run, index) + done, length - done);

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

static bool begin_write(struct run *run, uint64_t index)
{
    const uint8_t *bytes = bytes_of(run, index);
    uint32_t length = length_of(run, index);
    struct end *to = &run->to;

    run->copy->written = !*to->temporary;
    if (to->given->session)
        return (!(length % to->info.block_size) || complete_block(run, index, &length)) &&
               start(run, to, index, length);
    if (*to->temporary && !bytes[0] && !memcmp(bytes, bytes + 1, length - 1)) /* a hole */
        return lseek(to->fd, length, SEEK_CUR) >= 0 || fail_at(run, to);
    for (uint32_t done = 0; done < length;) {
        ssize_t count = write(to->fd, bytes + done, length - done);

        if (count < 0)
            return fail_at(run, to);
        done += (uint32_t)count;
    }
    return true;
}

/* Pieces go through four steps, in order. Writes keep as many buffers as they can use. */
static bool move_pieces(struct run *run)
{
    struct iser_copy *copy = run->copy;
    uint64_t count = (copy->size + run->piece - 1) / run->piece, reading = 0, writing = 0, done = 0;
    unsigned writes = !copy->to.session ? 1 : copy->from.session ? PIECES / 2 : PIECES;

    while (done < count) {
        bool good;

        if (writing < reading && writing - done < writes &&
            (!copy->from.session || reading == count || reading - done == PIECES)) {
            good = finish(run, &run->from, writing) && begin_write(run, writing);
            writing++;
        } else if (reading < count && reading - done < PIECES) {
            good = begin_read(run, reading++);
        } else {
            good = finish(run, &run->to, done++);
            if (good && copy->progress &&
                !copy->progress(copy->context, UTIL_MIN(done * run->piece, copy->size), copy->size))
                good = fail(run, "interrupted");
        }
        if (!good)
            return false;
    }
    return true;
}

/* Makes a rename last. A folder that we may not read cannot be flushed. */
static bool flush_folder(const char *path)
{
    char folder[PATH_MAX + 1];

    snprintf(folder, sizeof(folder), "%.*s.", folder_length(path), path);
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return errno == EACCES;
    int error = fsync(fd) && errno != EINVAL ? errno : 0;
    close(fd);
    errno = error;
    return !error;
}

static bool commit(struct run *run)
{
    struct end *to = &run->to;

    if (to->given->session)
        return !verbena_iser_flush(to->given->session, to->given->lun) || fail_at(run, to);
    if (fsync(to->fd) && errno != EINVAL && errno != EROFS) /* a pipe has nothing to flush */
        return fail_at(run, to);
    if (!*to->temporary)
        return true;
    if (rename(to->temporary, to->final))
        return fail_at(run, to);
    *to->temporary = '\0';
    run->copy->written = true;
    return flush_folder(to->final) || fail_at(run, to);
}

static void close_end(struct run *run, struct end *end)
{
    struct verbena_iser_session *session = end->given->session;

    if (end->fd >= 0)
        close(end->fd);
    if (*end->temporary)
        unlink(end->temporary);
    if (!session)
        return;
    while (verbena_iser_process(session, -1) > 0)
        ;
    for (unsigned i = 0; i < PIECES; i++)
        verbena_iser_command_free(end->commands[i]);
    verbena_iser_unregister(session, run->memory);
}

bool iser_copy(struct iser_copy *copy)
{
    const size_t size = (size_t)PIECES * PIECE_MAX;
    struct run run = {
        .copy = copy,
        .from = {.given = &copy->from, .fd = -1},
        .to = {.given = &copy->to, .fd = -1},
        .memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
        .piece = PIECE_MAX,
    };

    if (run.memory == MAP_FAILED)
        return fail(&run, "out of memory");
    bool good = open_ends(&run) && move_pieces(&run) && commit(&run);
    close_end(&run, &run.from);
    close_end(&run, &run.to);
    munmap(run.memory, size);
    return good;
}
