/* Whether a preloaded library can get into a program. The file may hold anything at all. */
#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "cli/doctor/doctor.h"

/* The ELF header of this very program, from the linker. */
extern const Elf64_Ehdr __ehdr_start;

enum {
    MAX_INTERPRETERS = 4, /* as in the kernel */
};

struct image {
    const char *path;
    const char *bytes;
    size_t size;
    Elf64_Ehdr header;
};

#define PROBLEM(remedy, ...) doctor_say(doctor, DOCTOR_PROBLEM, "program", remedy, __VA_ARGS__)

static bool read_entry(const struct image *image, uint64_t table, uint64_t index, void *out,
                       size_t size)
{
    if (table > image->size || index >= (image->size - table) / size)
        return false;
    memcpy(out, image->bytes + table + index * size, size);
    return true;
}

static const char *text_at(const struct image *image, uint64_t offset)
{
    bool whole = offset < image->size && memchr(image->bytes + offset, 0, image->size - offset);

    return whole ? image->bytes + offset : "";
}

static const char *loader_of(const struct image *image)
{
    Elf64_Phdr segment;

    for (unsigned i = 0; i < image->header.e_phnum; i++)
        if (read_entry(image, image->header.e_phoff, i, &segment, sizeof(segment)) &&
            segment.p_type == PT_INTERP)
            return text_at(image, segment.p_offset);
    return NULL;
}

struct imports {
    unsigned count;
    const char *unknown; /* a verb that the library does not define */
};

static void scan_symbols(const struct doctor *doctor, const struct image *image,
                         const Elf64_Shdr *symbols, struct imports *imports)
{
    Elf64_Shdr names;
    Elf64_Sym symbol;

    if (!read_entry(image, image->header.e_shoff, symbols->sh_link, &names, sizeof(names)))
        return;
    for (uint64_t i = 0; i < symbols->sh_size / sizeof(symbol) &&
                         read_entry(image, symbols->sh_offset, i, &symbol, sizeof(symbol));
         i++) {
        const char *name = text_at(image, names.sh_offset + symbol.st_name);
        bool verb = !strncmp(name + (*name == '_'), "ibv_", 4);

        if (symbol.st_shndx != SHN_UNDEF || (!verb && strncmp(name, "rdma_", 5) != 0))
            continue;
        imports->count++;
        if (verb && doctor->library && !dlsym(doctor->library, name))
            imports->unknown = name;
    }
}

static void check_imports(struct doctor *doctor, const struct image *image)
{
    /* A variable that only libibverbs itself reads. */
    static const char mark[] = "RDMAV_ALLOW_DISASSOC_DESTROY";
    struct imports imports = {0};
    Elf64_Shdr section;

    for (unsigned i = 0; i < image->header.e_shnum && !imports.count; i++)
        if (read_entry(image, image->header.e_shoff, i, &section, sizeof(section)) &&
            section.sh_type == SHT_DYNSYM)
            scan_symbols(doctor, image, &section, &imports);
    if (imports.unknown)
        doctor_say(doctor, DOCTOR_WARNING, "program",
                   "use a newer Verbena, or build the program with an older rdma-core",
                   "%s may call %.200s, which Verbena does not know; that call would crash",
                   image->path, imports.unknown);
    else if (!imports.count && memmem(image->bytes, image->size, mark, sizeof(mark)))
        PROBLEM("link it with the shared libibverbs",
                "%s has libibverbs linked into it, so its calls cannot be replaced", image->path);
    else
        doctor_say(doctor, DOCTOR_OK, "program", NULL, "%s is dynamically linked%s", image->path,
                   imports.count ? ", and calls libibverbs or librdmacm"
                                 : "; it calls no verbs itself, but its libraries or children may");
}

static void check_elf(struct doctor *doctor, struct image *image)
{
    if (!read_entry(image, 0, 0, &image->header, sizeof(image->header)) ||
        memcmp(image->header.e_ident, ELFMAG, SELFMAG) != 0) {
        doctor_say(doctor, DOCTOR_WARNING, "program", "check the program that it starts",
                   "%s is neither an ELF program nor a #! script, so /bin/sh would run it",
                   image->path);
        return;
    }
    const char *loader = loader_of(image);
    if (image->header.e_ident[EI_CLASS] != ELFCLASS64 ||
        image->header.e_machine != __ehdr_start.e_machine)
        PROBLEM("build it for this machine, with 64 bits",
                "%s is for another architecture than Verbena's library", image->path);
    else if (!loader)
        PROBLEM("link it dynamically (no -static; for Go, CGO_ENABLED=1); if it only starts other "
                "programs, check those",
                "%s is statically linked, so no library can be preloaded into it", image->path);
    else if (strstr(loader, "ld-musl"))
        PROBLEM("build it with glibc", "%s uses musl, and Verbena's library glibc", image->path);
    else if (access(loader, X_OK))
        PROBLEM("install that loader, or build the program here", "%s needs the loader %.200s: %s",
                image->path, loader, strerror(errno));
    else
        check_imports(doctor, image);
}

/* The loader ignores LD_PRELOAD in a program that gains privilege. */
static const char *privilege(const char *path, const struct stat *status)
{
    if (status->st_mode & S_ISUID && status->st_uid != getuid())
        return "is set-uid";
    if (status->st_mode & S_ISGID && status->st_mode & S_IXGRP && status->st_gid != getgid())
        return "is set-gid";
    return getuid() && getxattr(path, "security.capability", NULL, 0) > 0 ? "has file capabilities"
                                                                          : NULL;
}

static size_t word_at(const char **text, char out[PATH_MAX])
{
    *text += strspn(*text, " \t");
    size_t length = strcspn(*text, " \t\n");
    snprintf(out, PATH_MAX, "%.*s", (int)length, *text);
    *text += length;
    return length;
}

/* The program that a #! line names, looking through env. */
static void interpreter_of(const struct image *image, char out[PATH_MAX])
{
    char line[256] = "", word[PATH_MAX];
    const char *rest = line;

    memcpy(line, image->bytes + 2, UTIL_MIN(image->size - 2, sizeof(line) - 1));
    word_at(&rest, out);
    if (strcmp(basename(out), "env") != 0)
        return;
    while (word_at(&rest, word))
        if (word[0] != '-' && !strchr(word, '=')) {
            memcpy(out, word, PATH_MAX);
            return;
        }
}

/* Returns whether it is a script, and then replaces `name` with its interpreter's. */
static bool check_contents(struct doctor *doctor, const char *path, const struct stat *status,
                           char name[PATH_MAX])
{
    struct image image = {.path = path, .bytes = "", .size = (size_t)status->st_size};
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    void *mapping = image.size ? mmap(NULL, image.size, PROT_READ, MAP_PRIVATE, fd, 0) : NULL;

    close(fd);
    bool readable = mapping != MAP_FAILED;
    if (readable && mapping)
        image.bytes = mapping;
    bool script = readable && image.size > 2 && !memcmp(image.bytes, "#!", 2);
    const char *gain = script ? NULL : privilege(path, status);
    if (script) {
        interpreter_of(&image, name);
        doctor_say(doctor, DOCTOR_OK, "program", NULL, "%s is a script for %.255s", path, name);
    } else if (gain) {
        PROBLEM("run a plain copy of it: Verbena needs no privilege",
                "%s %s, so the loader ignores LD_PRELOAD", path, gain);
    } else if (!readable) {
        doctor_say(doctor, DOCTOR_WARNING, "program", "make it readable",
                   "cannot read %s, and so cannot check it", path);
    } else {
        check_elf(doctor, &image);
    }
    if (readable && mapping)
        munmap(mapping, image.size);
    return script;
}

void doctor_check_program(struct doctor *doctor, const char *program)
{
    char name[PATH_MAX], path[PATH_MAX];
    struct stat status;

    snprintf(name, sizeof(name), "%s", program);
    for (unsigned depth = 0; depth <= MAX_INTERPRETERS; depth++) {
        if (!config_find_program(name, path) || stat(path, &status)) {
            PROBLEM(strchr(name, '\r') ? "save the script with Unix line ends"
                                       : "install it, or give its path",
                    "%s is not found", name);
            return;
        }
        if (!S_ISREG(status.st_mode) || access(path, X_OK)) {
            PROBLEM("name a file, and let this user execute it (chmod +x)", "%s cannot be executed",
                    path);
            return;
        }
        if (!check_contents(doctor, path, &status, name))
            return;
    }
    PROBLEM("name a real interpreter in its first line", "%s leads only to further scripts",
            program);
}
