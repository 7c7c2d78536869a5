/* The target's public calls, and its loop. */
#include "storage/iser/target/target.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

int iser_target_fail(struct verbena_iser_target *target, int error, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    iser_reason_format(target->error, sizeof(target->error), format, arguments);
    va_end(arguments);
    return -error;
}

void iser_target_log(const struct verbena_iser_target *target, const char *format, ...)
{
    char line[2 * ISER_REASON_MAX];
    va_list arguments;

    if (!target->log)
        return;
    va_start(arguments, format);
    iser_reason_format(line, sizeof(line), format, arguments);
    va_end(arguments);
    target->log(target->log_context, line);
}

static void woken(struct iser_watch *watch)
{
    struct verbena_iser_target *target =
        UTIL_CONTAINER(watch, struct verbena_iser_target, wake_watch);
    struct util_list jobs;
    eventfd_t count;

    eventfd_read(target->wake_fd, &count);
    iser_workers_collect(&target->workers, &jobs);
    util_list_for_each (job, &jobs, struct iser_job, node)
        iser_task_executed(job);
    target->last_work = util_now();
}

struct verbena_iser_target *verbena_iser_target_new(const char *name)
{
    if (!iser_name_valid(name)) {
        errno = EINVAL;
        return NULL;
    }
    struct verbena_iser_target *target = calloc(1, sizeof(*target));
    if (!target)
        return NULL;
    memcpy(target->name, name, strlen(name) + 1);
    target->scsi.name = target->name;
    util_list_init(&target->connections);
    target->wake_watch.ready = woken;
    target->poller = epoll_create1(EPOLL_CLOEXEC);
    target->wake_fd = target->poller < 0 ? -1 : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    iser_workers_init(&target->workers, target->wake_fd);
    if (target->wake_fd >= 0 &&
        !iser_watch_add(target->poller, target->wake_fd, &target->wake_watch))
        return target;
    int error = errno;
    verbena_iser_target_free(target);
    errno = error;
    return NULL;
}

void verbena_iser_target_free(struct verbena_iser_target *target)
{
    if (!target)
        return;
    while (target->portal_count)
        iser_portal_close(&target->portals[--target->portal_count]);
    scsi_target_close(&target->scsi);
    if (target->wake_fd >= 0)
        close(target->wake_fd);
    if (target->poller >= 0)
        close(target->poller);
    explicit_bzero(&target->credentials, sizeof(target->credentials));
    free(target);
}

const char *verbena_iser_target_error(const struct verbena_iser_target *target)
{
    return target->error;
}

int verbena_iser_target_set_text(struct verbena_iser_target *target,
                                 enum verbena_iser_text_setting setting, const char *value)
{
    const char *problem = iser_credentials_set(&target->credentials, setting, value);

    return problem ? iser_target_fail(target, EINVAL, "%s", problem) : 0;
}

void verbena_iser_target_set_log(struct verbena_iser_target *target,
                                 void (*log)(void *context, const char *line), void *context)
{
    target->log = log;
    target->log_context = context;
}

int verbena_iser_target_add_file(struct verbena_iser_target *target, const char *path,
                                 uint32_t block_size, unsigned flags)
{
    struct scsi_store store;
    const char *reason;

    if (flags & ~VERBENA_ISER_READ_ONLY)
        return iser_target_fail(target, EINVAL, "unknown flags 0x%x", flags);
    int error = scsi_file_open(&store, path, flags & VERBENA_ISER_READ_ONLY, block_size, &reason);
    if (!error && (reason = scsi_target_add(&target->scsi, &store))) {
        store.ops.close(store.context);
        error = -EINVAL;
    }
    if (error)
        return iser_target_fail(target, -error, "cannot serve %s: %s", path, reason);
    if (store.size % store.block_size)
        iser_target_log(target, "%s: its last %u bytes are less than a block, and are not served",
                        path, (unsigned)(store.size % store.block_size));
    return (int)target->scsi.count - 1;
}

int verbena_iser_target_add_store(struct verbena_iser_target *target,
                                  const struct verbena_iser_store *given, size_t store_size,
                                  void *context, uint64_t size, uint32_t block_size)
{
    struct verbena_iser_store ops = {0};

    memcpy(&ops, given, UTIL_MIN(store_size, sizeof(ops)));
    struct scsi_store store = {
        .ops = {.read = ops.read,
                .write = ops.write,
                .flush = ops.flush,
                .discard = ops.write ? ops.discard : NULL,
                .try_read = ops.try_read,
                .close = ops.close},
        .context = context,
        .size = size,
        .block_size = block_size ? block_size : 512,
    };
    const char *reason = ops.read ? scsi_target_add(&target->scsi, &store) : "it cannot read";
    if (reason)
        return iser_target_fail(target, EINVAL, "cannot serve the store: %s", reason);
    return (int)target->scsi.count - 1;
}

void iser_target_step(struct verbena_iser_target *target, bool may_wait)
{
    unsigned aborting = target->aborting;
    bool busy = false;

    target->now = util_now();
    bool arm = target->now - target->last_work > ISER_SPIN;
    util_list_for_each (connection, &target->connections, struct iser_connection, node)
        if (iser_connection_serve(connection, arm))
            target->last_work = util_now();
    uint64_t deadline = UTIL_NEVER;
    /* One connection's request may have left work for another that was served before it. */
    util_list_for_each (connection, &target->connections, struct iser_connection, node) {
        if (connection->link->closed)
            continue;
        busy |= connection->link->pending || connection->link->error;
        deadline = UTIL_MIN(deadline, connection->deadline);
    }
    busy |= target->last_work > target->now || (aborting && !target->aborting);
    for (unsigned i = 0; i < target->portal_count; i++) {
        uint64_t resume_time = iser_portal_resume(&target->portals[i]);

        deadline = UTIL_MIN(deadline, resume_time);
    }
    if (target->stopping && !target->connection_count)
        return;
    iser_watch_wait(target->poller, busy || !may_wait ? 0 : deadline);
}

int verbena_iser_target_run(struct verbena_iser_target *target)
{
    const char *problem = iser_credentials_check(&target->credentials);

    if (problem)
        return iser_target_fail(target, EINVAL, "%s", problem);
    while (!atomic_exchange(&target->stop_wanted, false))
        iser_target_step(target, true);
    target->stopping = true;
    target->now = util_now();
    util_list_for_each (connection, &target->connections, struct iser_connection, node)
        iser_connection_drain(connection);
    while (target->connection_count)
        iser_target_step(target, true);
    iser_workers_stop(&target->workers);
    target->stopping = false;

    int error = scsi_target_flush(&target->scsi);
    if (error)
        return iser_target_fail(target, -error, "cannot flush a disk, so writes may be lost: %s",
                                strerror(-error));
    return 0;
}

void verbena_iser_target_stop(struct verbena_iser_target *target)
{
    int saved = errno;

    atomic_store(&target->stop_wanted, true);
    eventfd_write(target->wake_fd, 1);
    errno = saved;
}
