/* Small files of sysfs and proc. Opening one costs more than reading it, so counters stay open. */
#include <ctype.h>
#include <fcntl.h>
#include <stdlib.h>

#include "common/util/sys.h"
#include "monitor/sources/sources.h"

struct open_file {
    int fd;
    bool used; /* since the last sweep */
};

static int open_file(int folder, const char *name)
{
    return openat(folder, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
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
    int fd = open_file(folder, name);
    bool read = read_from_start(fd, out, size);

    util_close(&fd);
    return read;
}

double monitor_read_number(int folder, const char *name)
{
    char text[64];

    monitor_read_text(folder, name, text, sizeof(text));
    return isdigit((unsigned char)*text) ? strtod(text, NULL) : NAN;
}

bool monitor_files_read(struct monitor_files *files, uint64_t key, int folder, const char *name,
                        char *out, size_t size)
{
    struct open_file *file = util_table_get(&files->open, key);

    if (!file && files->open.count >= files->limit)
        return monitor_read_text(folder, name, out, size);
    if (!file) {
        file = util_allocate(sizeof(*file));
        file->fd = open_file(folder, name);
        util_put(&files->open, key, file);
    }
    file->used = read_from_start(file->fd, out, size);
    return file->used;
}

void monitor_files_sweep(struct monitor_files *files)
{
    struct util_table kept = {0};

    util_table_for_each (slot, &files->open) {
        struct open_file *file = slot->value;

        if (file->used) {
            file->used = false;
            util_put(&kept, slot->key, file);
        } else {
            util_close(&file->fd);
            free(file);
        }
    }
    util_table_clear(&files->open);
    files->open = kept;
}
