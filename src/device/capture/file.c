/*
 * A pcap file that several processes append to. They agree through POSIX record locks, which end
 * with their process and are not inherited.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/host/user.h"
#include "common/util/clock.h"
#include "common/util/log.h"
#include "common/util/sys.h"
#include "common/util/text.h"
#include "device/capture/internal.h"

enum {
    BUFFER_SIZE = 256 * 1024,
    RECALL_SIZE = 1024 * 1024,
    SMALLEST_PAGE = 4096,
};

/* The bytes that are locked. They lie past any real data, in case locks are mandatory. */
#define APPEND_LOCK (INT64_C(1) << 61)
#define IN_USE_LOCK (APPEND_LOCK + 2)
#define BYPASS_LOCK (APPEND_LOCK + 4) /* shared by those who append without APPEND_LOCK */
#define FIRST_MARK (INT64_C(1) << 62)
#define APPEND_PATIENCE (2 * UTIL_MS) /* longer than a write, and far shorter than a timeout */

static const struct file_header {
    uint32_t magic;
    uint16_t major, minor;
    uint32_t reserved[2];
    uint32_t snap_length, link_type;
} file_header = {0xa1b2c3d4, 2, 4, {0, 0}, 262144, 1};

struct record_header {
    uint32_t seconds, microseconds;
    uint32_t captured, length;
};

static long lock_byte(int fd, off_t byte, short type)
{
    struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};

    return util_syscall(SYS_fcntl, fd, F_SETLK, (long)&lock, 0, 0);
}

/* Whether another process has locked the byte. */
static bool is_locked(int fd, off_t byte)
{
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};

    return util_syscall(SYS_fcntl, fd, F_GETLK, (long)&lock, 0, 0) == 0 && lock.l_type != F_UNLCK;
}

/*
 * A holder that is stopped or starved must not hold up the run, so the wait is short. O_APPEND
 * keeps the records apart without the lock.
 */
static void lock_for_append(int fd)
{
    uint64_t limit = capture.file.blocked ? 0 : util_now() + APPEND_PATIENCE;
    long result;

    while ((result = lock_byte(fd, APPEND_LOCK, F_WRLCK)) == -EAGAIN && util_now() < limit)
        util_sleep(20 * UTIL_US);
    capture.file.blocked = result == -EAGAIN;
    if (capture.file.blocked)
        lock_byte(fd, BYPASS_LOCK, F_RDLCK);
}

static void unlock_after_append(int fd)
{
    lock_byte(fd, capture.file.blocked ? BYPASS_LOCK : APPEND_LOCK, F_UNLCK);
}

static long read_at(int fd, void *buffer, size_t size, off_t offset)
{
    return util_syscall(SYS_pread64, fd, (long)buffer, (long)size, offset, 0);
}

static off_t size_of(int fd)
{
    return util_syscall(SYS_lseek, fd, 0, SEEK_END, 0, 0);
}

static long cut_at(int fd, off_t size)
{
    return util_syscall(SYS_ftruncate, fd, size, 0, 0, 0);
}

/* Where our last write ended. */
static off_t position_in(int fd)
{
    return util_syscall(SYS_lseek, fd, 0, SEEK_CUR, 0, 0);
}

/* Appends all of it or nothing. */
static long append(int fd, const void *data, size_t length)
{
    long done = util_write_without_signals(fd, data, length);

    if (done < 0 || (size_t)done == length)
        return UTIL_MIN(done, 0);
    off_t start = position_in(fd) - done;
    /* A write that is cut short does not say why, and the next one does. */
    long error = util_write_without_signals(fd, (const char *)data + done, 1);
    cut_at(fd, start);
    return error < 0 ? error : -ENOSPC;
}

/*
 * Makes the file end with a whole record. SIGKILL ends a write only between two pages, so a file of
 * any other size needs no look.
 */
static void mend(void)
{
    off_t size = size_of(capture.file.fd);
    struct record_header record;

    if (size == 0)
        append(capture.file.fd, &file_header, sizeof(file_header));
    if (size == 0 || size % SMALLEST_PAGE || capture.file.blocked)
        return;

    off_t end = capture.file.whole <= size ? capture.file.whole : (off_t)sizeof(file_header);

    while (read_at(capture.file.fd, &record, sizeof(record), end) == sizeof(record) &&
           end + (off_t)sizeof(record) + record.captured <= size)
        end += (off_t)sizeof(record) + record.captured;
    /* The half record may be a write that is still under way. */
    if (end < size && !is_locked(capture.file.fd, BYPASS_LOCK) && size_of(capture.file.fd) == size)
        cut_at(capture.file.fd, end);
}

void capture_file_stop(void)
{
    if (capture.recording)
        util_close(&capture.file.fd);
    free(capture.file.buffer);
    capture.file.buffer = NULL;
    capture.file.used = 0;
    capture.recording = false;
    util_table_clear(&capture.claimed);
    util_table_clear(&capture.heard);
    capture_update_active();
}

static void write_out(void)
{
    if (!capture.file.shared)
        capture.file.shared = !lock_byte(capture.file.fd, IN_USE_LOCK, F_RDLCK);
    lock_for_append(capture.file.fd);
    mend();

    long result =
        capture.file.used ? append(capture.file.fd, capture.file.buffer, capture.file.used) : 0;

    if (capture.file.used && !capture.file.blocked)
        capture.file.whole = position_in(capture.file.fd);
    unlock_after_append(capture.file.fd);
    capture.file.used = 0;
    if (result < 0) {
        util_log("--capture: recording ends here, since the file cannot be written: %s",
                 strerror((int)-result));
        capture_file_stop();
    }
}

void capture_file_flush(void)
{
    if (capture.file.used)
        write_out();
}

void capture_finish(void)
{
    if (capture.recording)
        write_out();
}

void capture_file_add(const void *headers, size_t header_length, const void *data, size_t length)
{
    uint64_t now = util_clock(CLOCK_REALTIME);
    uint32_t size = (uint32_t)(header_length + length);
    struct record_header record = {now / UTIL_SECOND, now % UTIL_SECOND / UTIL_US, size, size};

    if (capture.file.used + sizeof(record) + size > BUFFER_SIZE)
        capture_file_flush();
    if (!capture.recording)
        return;

    uint8_t *at = mempcpy(capture.file.buffer + capture.file.used, &record, sizeof(record));

    at = mempcpy(at, headers, header_length);
    if (length)
        memcpy(at, data, length);
    capture.file.used += sizeof(record) + size;
}

bool capture_file_recalls(const void *bytes, size_t length)
{
    UTIL_KEEP_ERRNO;
    off_t size = size_of(capture.file.fd);
    char *tail = malloc(RECALL_SIZE);
    long got =
        tail ? read_at(capture.file.fd, tail, RECALL_SIZE, UTIL_MAX(size - RECALL_SIZE, 0)) : 0;
    bool found = got > 0 && memmem(tail, (size_t)got, bytes, length);

    free(tail);
    return found;
}

void capture_file_mark(uint64_t key, bool on)
{
    lock_byte(capture.file.fd, FIRST_MARK + (off_t)(key >> 3), on ? F_RDLCK : F_UNLCK);
}

bool capture_file_marked(uint64_t key)
{
    return is_locked(capture.file.fd, FIRST_MARK + (off_t)(key >> 3));
}

/* Several processes may write the header at once: it goes to the same place, and is not appended.
 */
static const char *check_header(int fd)
{
    struct file_header found;
    long result = read_at(fd, &found, sizeof(found), 0);

    if (result == 0)
        result = append(fd, &file_header, sizeof(file_header));
    else if (result > 0 &&
             (result < (long)sizeof(found) || memcmp(&found, &file_header, sizeof(found)) != 0))
        return "it holds something other than a capture of Verbena's; remove it or name another";
    return result < 0 ? strerror((int)-result) : NULL;
}

static bool holds_text(int fd)
{
    char start[256];
    long count = read_at(fd, start, sizeof(start), 0);

    return count > 0 && util_is_text(start, (size_t)count);
}

/* Opens the file and sees to its header. After a failure *fd is still to be closed. */
static const char *open_file(const char *path, bool afresh, int *fd)
{
    struct stat status;

    *fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0600);
    if (*fd < 0 || fstat(*fd, &status) < 0)
        return strerror(errno);
    if (!S_ISREG(status.st_mode))
        return "it is not a regular file; to watch live, use `verbena dump -i verbena0`";

    /* Text is replaced, and so is our own capture while nobody is using it. Nothing else is. */
    if (afresh && holds_text(*fd) && !host_make_private(*fd, path))
        cut_at(*fd, 0);
    const char *problem = check_header(*fd) ?: host_make_private(*fd, path);

    if (!problem && afresh && !lock_byte(*fd, IN_USE_LOCK, F_WRLCK))
        cut_at(*fd, sizeof(file_header));
    lock_byte(*fd, IN_USE_LOCK, F_RDLCK);
    fcntl(*fd, F_SETFL, O_APPEND);
    return problem;
}

const char *capture_prepare(const char *path)
{
    int fd;
    const char *problem = open_file(path, true, &fd);

    util_close(&fd);
    return problem;
}

const char *capture_open(const char *path)
{
    capture_file_flush();
    capture_file_stop();

    const char *problem = open_file(path, false, &capture.file.fd);

    if (!problem && !(capture.file.buffer = malloc(BUFFER_SIZE)))
        problem = strerror(ENOMEM);
    if (problem) {
        util_close(&capture.file.fd);
        return problem;
    }
    capture.file.whole = sizeof(file_header);
    capture.file.shared = false;
    capture.recording = true;
    capture_update_active();
    return NULL;
}
