#include "watch/report/symbols.h"

#include <elfutils/libdwelf.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/hash.h"
#include "common/util/memory.h"
#include "common/util/text.h"
#include "watch/report/places.h"

/* The C++ ABI's demangler. Its header is not C. */
char *demangle(const char *name, char *buffer, size_t *size, int *status) __asm__("__cxa_demangle");

struct file {
    Dwfl *session;
    Dwfl_Module *module; /* NULL if the file that ran cannot be had */
    const char *path;
    bool replaced;
    struct util_table addresses; /* struct resolved, by offset */
};

struct resolved {
    unsigned count;
    struct report_frame frames[];
};

struct report_symbols {
    struct util_table files; /* by a hash of the path and the build id */
    struct util_table texts; /* each once, by its hash */
};

struct report_symbols *report_symbols_new(void)
{
    elf_version(EV_CURRENT);
    return util_allocate(sizeof(struct report_symbols));
}

void report_symbols_free(struct report_symbols *symbols)
{
    if (!symbols)
        return;
    util_table_for_each (slot, &symbols->files) {
        struct file *file = slot->value;

        dwfl_end(file->session);
        util_table_free_all(&file->addresses);
    }
    util_table_free_all(&symbols->files);
    util_table_free_all(&symbols->texts);
    free(symbols);
}

static const char *keep_text(struct report_symbols *symbols, const char *text, size_t length)
{
    char safe[PATH_MAX];
    size_t size = strlen(util_text_printable(safe, sizeof(safe), text, length)) + 1;
    uint64_t key = util_hash(UTIL_HASH_START, safe, size);

    return util_table_get(&symbols->texts, key)
               ?: util_need(util_table_put_copy(&symbols->texts, key, safe, size));
}

/* Without what the compiler and the linker add, as in send.constprop.0 and memcpy@GLIBC_2.14. */
static size_t length_without_suffix(const char *name)
{
    static const char *const suffixes[] = {"@",      ".cold",      ".constprop.", ".isra.",
                                           ".part.", ".lto_priv.", ".llvm."};
    size_t length = strlen(name);

    for (size_t i = 0; i < UTIL_COUNT(suffixes); i++) {
        const char *suffix = strstr(name, suffixes[i]);

        if (suffix)
            length = UTIL_MIN(length, (size_t)(suffix - name));
    }
    return length;
}

static const char *keep_function(struct report_symbols *symbols, const char *name)
{
    if (!name || !name[0])
        return NULL;
    char *bare = util_need(strndup(name, length_without_suffix(name)));
    char *plain = strncmp(bare, "_Z", 2) ? NULL : demangle(bare, NULL, NULL, &(int){0});
    const char *kept = keep_text(symbols, plain ?: bare, strlen(plain ?: bare));

    free(plain);
    free(bare);
    return kept;
}

static const char *keep_source(struct report_symbols *symbols, const struct report_place *place)
{
    char joined[PATH_MAX], real[PATH_MAX];
    const char *path = place->file;

    if (!path)
        return NULL;
    if (path[0] != '/' && place->directory && place->directory[0] == '/') {
        snprintf(joined, sizeof(joined), "%s/%s", place->directory, path);
        path = joined;
    }
    /* A build in a folder of its own names its sources as build/../src. */
    if (path[0] == '/' && strstr(path, "./") && realpath(path, real))
        path = real;
    return keep_text(symbols, path, strlen(path));
}

static bool has_build_id(int fd, const struct report_module *module)
{
    Elf *elf = elf_begin(fd, ELF_C_READ, NULL);
    const void *id;
    ssize_t length = elf ? dwelf_elf_gnu_build_id(elf, &id) : -1;
    bool same = length == (ssize_t)module->build_id_length &&
                (!length || !memcmp(id, module->build_id, module->build_id_length));

    elf_end(elf);
    return same;
}

/* Returns a descriptor if `path` leads to that very build, or else -1. */
static int open_build(const char *path, const struct report_module *module)
{
    struct stat status;

    if (stat(path, &status) || !S_ISREG(status.st_mode))
        return -1;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0 || has_build_id(fd, module))
        return fd;
    close(fd);
    return -1;
}

/* The process may see other files than we do, and keeps its program after that is rebuilt. */
static int open_module(const struct report_module *module)
{
    char path[PATH_MAX + 32];
    int fd = open_build(module->path, module);

    if (fd < 0 && module->pid > 0) {
        snprintf(path, sizeof(path), "/proc/%d/root%s", module->pid, module->path);
        fd = open_build(path, module);
    }
    if (fd < 0 && module->pid > 0 && module->build_id_length) {
        snprintf(path, sizeof(path), "/proc/%d/exe", module->pid);
        fd = open_build(path, module);
    }
    return fd;
}

static void load(struct file *file, const struct report_module *module)
{
    static const Dwfl_Callbacks callbacks = {.find_debuginfo = dwfl_standard_find_debuginfo};
    int fd = open_module(module);

    file->replaced = fd < 0 && module->path[0] == '/';
    if (fd < 0)
        return;
    /* With it, libdw would send build ids to a server and wait for the answer. */
    unsetenv("DEBUGINFOD_URLS");
    file->session = dwfl_begin(&callbacks);
    if (file->session) {
        file->module = dwfl_report_elf(file->session, module->path, module->path, fd, 0, true);
        dwfl_report_end(file->session, NULL, NULL);
    }
    if (!file->module)
        close(fd);
}

static struct file *find_file(struct report_symbols *symbols, const struct report_module *module)
{
    uint64_t key = util_hash(util_hash(UTIL_HASH_START, module->path, strlen(module->path) + 1),
                             module->build_id, module->build_id_length);
    struct file *file = util_table_get(&symbols->files, key);

    if (file)
        return file;
    file = util_allocate(sizeof(*file));
    util_put(&symbols->files, key, file);
    file->path = keep_text(symbols, module->path, strlen(module->path));
    load(file, module);
    return file;
}

static struct resolved *resolve(struct report_symbols *symbols, struct file *file, uint64_t offset)
{
    struct report_place places[REPORT_MOST_FRAMES] = {{0}};
    struct resolved *resolved = util_table_get(&file->addresses, offset);

    if (resolved)
        return resolved;
    unsigned count =
        file->module ? report_places(file->module, offset, places, REPORT_MOST_FRAMES) : 1;
    resolved = util_allocate(sizeof(*resolved) + count * sizeof(*resolved->frames));
    util_put(&file->addresses, offset, resolved);
    resolved->count = count;
    for (unsigned i = 0; i < count; i++)
        resolved->frames[i] = (struct report_frame){
            .function = keep_function(symbols, places[i].function),
            .file = keep_source(symbols, &places[i]),
            .line = places[i].line,
            .library = file->path,
            .offset = offset,
            .replaced = file->replaced,
        };
    return resolved;
}

static void add_frame(struct report_stack *stack, struct report_frame frame)
{
    if (stack->count < REPORT_MOST_FRAMES)
        stack->frames[stack->count++] = frame;
}

void report_symbols_resolve(struct report_symbols *symbols, const struct report_module *module,
                            uint64_t offset, struct report_stack *stack)
{
    const struct resolved *resolved =
        module ? resolve(symbols, find_file(symbols, module), offset) : NULL;

    if (!resolved)
        add_frame(stack, (struct report_frame){.offset = offset});
    for (unsigned i = 0; resolved && i < resolved->count; i++)
        add_frame(stack, resolved->frames[i]);
}
