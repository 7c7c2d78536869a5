/* Small files of sysfs and proc. Opening one costs more than reading it, so a port's stay open. */
#include <ctype.h>
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/util/clock.h"
#include "common/util/sys.h"
#include "common/util/text.h"
#include "monitor/sources/sources.h"

/* A folder that changed more lately might change again, and keep the same time. */
#define SETTLING_SECONDS 2

/* The folders whose files stay open. The first are those of counters, in the order of reading. */
static const struct {
    const char *name;
    bool of_device;
    enum monitor_folder kind;
} folders[] = {
    {"counters", false, MONITOR_IN_COUNTERS},
    {"counters_ext", false, MONITOR_IN_COUNTERS_EXT},
    {"hw_counters", false, MONITOR_IN_HW_COUNTERS},
    {"hw_counters", true, MONITOR_IN_HW_COUNTERS},
    {.name = "."},
    {.name = "gids"},
    {.name = "gid_attrs/ndevs"},
    {.name = ".", .of_device = true},
    {.name = "device", .of_device = true},
};
#define PORT_COUNTER_FOLDERS 3

#define NOT_KEPT (-1)
#define ABSENT (-2)

static int open_file(int folder, const char *name, int flags)
{
    return openat(folder, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK | flags);
}

static bool read_from_start(int fd, char *out, size_t size)
{
    ssize_t length = fd < 0 ? -1 : pread(fd, out, size - 1, 0);
    bool read = length >= 0;

    while (length > 0 && isspace((unsigned char)out[length - 1]))
        length--;
    out[UTIL_MAX(length, 0)] = '\0';
    return read;
}

bool monitor_read_text(int folder, const char *name, char *out, size_t size)
{
    int fd = open_file(folder, name, 0);
    bool read = read_from_start(fd, out, size);

    util_close(&fd);
    return read;
}

static double leading_number(const char *text)
{
    return isdigit((unsigned char)*text) ? strtod(text, NULL) : NAN;
}

double monitor_read_number(int folder, const char *name)
{
    char text[64];

    monitor_read_text(folder, name, text, sizeof(text));
    return leading_number(text);
}

void monitor_files_close(struct monitor_files *files)
{
    for (size_t i = 0; i < files->counter_count; i++)
        if (files->counter_files[i].fd >= 0)
            util_close(&files->counter_files[i].fd);
    util_table_for_each (slot, &files->others) {
        int *fd = slot->value;

        if (*fd >= 0)
            util_close(fd);
        free(fd);
    }
    util_table_clear(&files->others);
    free(files->counter_files);
    free(files->counters);
    *files = (struct monitor_files){.limit = files->limit};
}

/* A number that changes when a file is added or replaced; 0 if a later change might not show. */
static uint64_t stamp_of(const int *parents, uint64_t stamp)
{
    time_t settled = (time_t)(util_clock(CLOCK_REALTIME) / UTIL_SECOND) - SETTLING_SECONDS;

    for (size_t i = 0; i < UTIL_COUNT(folders); i++) {
        struct stat folder = {0};

        fstatat(parents[folders[i].of_device], folders[i].name, &folder, 0);
        if (folder.st_ctim.tv_sec > settled)
            return 0;
        stamp = monitor_key_number(stamp, folder.st_ino);
        stamp = monitor_key_bytes(stamp, &folder.st_ctim, sizeof(folder.st_ctim));
    }
    return stamp;
}

void monitor_files_begin(struct monitor_files *files, int port, int device, bool only_port)
{
    uint64_t stamp = stamp_of((int[]){port, device}, monitor_key_number(only_port, files->limit));

    if (!stamp || stamp != files->stamp)
        monitor_files_close(files);
    files->stamp = stamp;
    files->parents[0] = port;
    files->parents[1] = device;
    files->only_port = only_port;
}

/* Returns a descriptor, NOT_KEPT or ABSENT. No stamp covers the target of a symbolic link. */
static int keep_open(struct monitor_files *files, int folder, const char *name)
{
    if (!files->stamp || files->open_count >= files->limit)
        return NOT_KEPT;
    int fd = open_file(folder, name, O_NOFOLLOW);
    files->open_count += fd >= 0;
    return fd >= 0 ? fd : errno == ENOENT ? ABSENT : NOT_KEPT;
}

bool monitor_files_text(struct monitor_files *files, int folder, const char *name, char *out,
                        size_t size)
{
    uint64_t key = monitor_key_text(0, name);
    int *fd = util_table_get(&files->others, key);

    if (!fd) {
        fd = util_allocate(sizeof(*fd));
        *fd = keep_open(files, folder, name);
        util_put(&files->others, key, fd);
    }
    return *fd == NOT_KEPT ? monitor_read_text(folder, name, out, size)
                           : read_from_start(*fd, out, size);
}

double monitor_files_number(struct monitor_files *files, int folder, const char *name)
{
    char text[64];

    monitor_files_text(files, folder, name, text, sizeof(text));
    return leading_number(text);
}

static void list_counters(struct monitor_files *files, unsigned which, struct monitor_port *port)
{
    int folder =
        open_file(files->parents[folders[which].of_device], folders[which].name, O_DIRECTORY);
    DIR *listing = folder < 0 ? NULL : fdopendir(folder);

    if (!listing) {
        /* Such as for want of descriptors: the next reading tries again. */
        files->stamp = errno == ENOENT ? files->stamp : 0;
        util_close(&folder);
        return;
    }
    for (struct dirent *entry; (entry = readdir(listing));) {
        /* lifespan is the driver's cache time. */
        if (entry->d_name[0] == '.' || !strcmp(entry->d_name, "lifespan") ||
            !monitor_driver_counter_add(port, folders[which].kind, "", entry->d_name))
            continue;
        files->counter_files = util_resize(files->counter_files, files->counter_count + 1,
                                           sizeof(*files->counter_files));
        files->counter_files[files->counter_count++] =
            (struct monitor_counter_file){keep_open(files, folder, entry->d_name), which};
    }
    closedir(listing);
}

static void read_counter(const struct monitor_files *files, const struct monitor_counter_file *file,
                         struct monitor_driver_counter *counter)
{
    char text[32], path[NAME_MAX];
    bool read;

    if (file->fd == NOT_KEPT) {
        snprintf(path, sizeof(path), "%s/%s", folders[file->folder].name, counter->name);
        read = monitor_read_text(files->parents[folders[file->folder].of_device], path, text,
                                 sizeof(text));
    } else {
        read = read_from_start(file->fd, text, sizeof(text));
    }
    counter->failed = !read || !*text;
    if (!util_text_number(text, UINT64_MAX, &counter->value))
        counter->value = MONITOR_UNKNOWN;
}

void monitor_files_read_counters(struct monitor_files *files, struct monitor_port *port)
{
    if (files->counters) {
        port->driver_counters = monitor_driver_counters_copy(files->counters, files->counter_count);
        port->driver_counter_count = files->counter_count;
    } else {
        /* The device's own counters belong to no port, unless it has just one. */
        for (unsigned i = 0; i < PORT_COUNTER_FOLDERS + (unsigned)files->only_port; i++)
            list_counters(files, i, port);
        files->counters = monitor_driver_counters_copy(port->driver_counters, files->counter_count);
    }
    for (size_t i = 0; i < files->counter_count; i++)
        read_counter(files, &files->counter_files[i], &port->driver_counters[i]);
}
