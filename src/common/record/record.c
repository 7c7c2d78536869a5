#include "common/record/record.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "common/host/user.h"
#include "common/util/random.h"
#include "common/util/sys.h"

#define READERS_PER_ROUND 16
#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE | F_SEAL_SEAL)

void record_init(struct record_writer *record)
{
    *record = (struct record_writer){.memfd = -1, .listener = -1};
}

static int create_file(struct record_writer *record, const struct record_kind *kind)
{
    /* The kernel drops this lock when we end or exec, which is how readers know. */
    struct flock alive = {.l_type = F_WRLCK, .l_len = 1};
    struct rlimit limit;
    char name[32];

    /* Growing the file past the limit would kill the program with SIGXFSZ. */
    if (!getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur < kind->size)
        return -EFBIG;
    snprintf(name, sizeof(name), "verbena-%s", kind->name);
    record->kind = kind;
    record->memfd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (record->memfd < 0 || ftruncate(record->memfd, (off_t)kind->size) ||
        fcntl(record->memfd, F_SETLK, &alive))
        return -errno;
    return 0;
}

static int write_part(int fd, const void *memory, const struct iovec *part)
{
    if (lseek(fd, (const char *)part->iov_base - (const char *)memory, SEEK_SET) < 0)
        return -errno;
    return util_write(fd, part->iov_base, part->iov_len) == (long)part->iov_len ? 0 : -ENOMEM;
}

static int map_and_seal(struct record_writer *record, struct record_header *memory)
{
    const struct record_kind *kind = record->kind;

    if (mmap(memory, kind->size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, record->memfd,
             0) == MAP_FAILED)
        return -errno;
    *memory = (struct record_header){kind->magic, kind->version, util_random()};
    if (fcntl(record->memfd, F_ADD_SEALS, SEALS))
        return -errno;
    record->memory = memory;
    return 0;
}

int record_create(struct record_writer *record, const struct record_kind *kind, void *memory,
                  const struct iovec *parts, size_t count)
{
    int error = create_file(record, kind);

    for (size_t i = 0; !error && i < count; i++)
        error = write_part(record->memfd, memory, &parts[i]);
    if (!error)
        error = map_and_seal(record, memory);
    if (error)
        util_close(&record->memfd);
    return error;
}

int record_listen(struct record_writer *record)
{
    const struct record_header *header = record->memory;
    struct util_unix_name name = util_unix_name(RECORD_SOCKET_PREFIX "%016" PRIx64 "-%d",
                                                record->kind->name, header->id, record->memfd);
    int listener = util_unix_bind(SOCK_SEQPACKET, &name);

    if (listener < 0)
        return listener;
    int error = (int)util_syscall(SYS_listen, listener, SOMAXCONN, 0, 0, 0);
    if (error)
        util_close(&listener);
    record->listener = listener;
    return error;
}

static int send_if_trusted(const struct record_writer *record, int connection)
{
    if (!host_peer_is_trusted(connection))
        return -EPERM;
    return util_send_files(connection, &(char){(char)record->kind->version}, 1, &record->memfd, 1);
}

int record_offer(const struct record_writer *record, const struct util_unix_name *name)
{
    int connection = util_unix_connect(SOCK_SEQPACKET, name);
    int error = connection < 0 ? connection : send_if_trusted(record, connection);

    util_close(&connection);
    return error;
}

bool record_serve(const struct record_writer *record)
{
    for (int i = 0; i < READERS_PER_ROUND; i++) {
        int connection = util_accept(record->listener);

        if (connection < 0)
            return connection == -EAGAIN;
        send_if_trusted(record, connection);
        util_close(&connection);
    }
    return true;
}

void record_close(struct record_writer *record)
{
    util_close(&record->listener);
    util_close(&record->memfd);
    if (record->memory)
        (void)mmap(record->memory, record->kind->size, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    record_init(record);
}
