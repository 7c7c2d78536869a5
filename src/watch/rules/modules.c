/* The files that code comes from, noted while they are loaded. No lock of the loader's is taken. */
#include <dlfcn.h>
#include <elf.h>
#include <gnu/libc-version.h>
#include <limits.h>
#include <link.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "common/host/mappings.h"
#include "common/util/hash.h"
#include "watch/rules/frame.h"

#define DEVICE_LIBRARY "/libverbena-preload.so"

static struct rules_module *modules;

bool rules_same_module(const void *a, const void *b)
{
    struct dl_find_object first, second;

    return a && b && !_dl_find_object((void *)a, &first) && !_dl_find_object((void *)b, &second) &&
           first.dlfo_link_map == second.dlfo_link_map;
}

static void search_notes(struct rules_module *module, const ElfW(Phdr) * segment)
{
    const char *next = (const char *)(module->bias + segment->p_vaddr);
    const char *end = next + segment->p_memsz;
    size_t unit = segment->p_align == 8 ? 8 : 4;

    while (end - next >= (ptrdiff_t)sizeof(ElfW(Nhdr))) {
        const ElfW(Nhdr) *note = (const void *)next;
        const char *value = next + util_align(sizeof(*note) + note->n_namesz, unit);

        next = value + util_align(note->n_descsz, unit);
        if (next <= end && note->n_type == NT_GNU_BUILD_ID && note->n_namesz == sizeof("GNU") &&
            !strcmp((const char *)(note + 1), "GNU") && note->n_descsz <= FINDINGS_MAX_BUILD_ID) {
            module->build_id_size = note->n_descsz;
            memcpy(module->build_id, value, note->n_descsz);
        }
    }
}

/* Of the program's own file, which has no name, the loader may give only one segment's start. */
static void find_build_id(struct rules_module *module, const struct dl_find_object *object)
{
    const ElfW(Ehdr) *header = object->dlfo_map_start;
    const ElfW(Phdr) *segments = (const void *)getauxval(AT_PHDR);
    size_t count = getauxval(AT_PHNUM);

    if (object->dlfo_link_map->l_name[0]) {
        if (memcmp(header->e_ident, ELFMAG, SELFMAG) != 0 ||
            header->e_phoff + header->e_phnum * sizeof(*segments) > (size_t)getpagesize())
            return;
        segments = (const void *)((const char *)header + header->e_phoff);
        count = header->e_phnum;
    }
    for (size_t i = 0; i < count; i++)
        if (segments[i].p_type == PT_NOTE)
            search_notes(module, &segments[i]);
}

static bool keep_first(const struct host_mapping *mapping, void *first)
{
    *(struct host_mapping *)first = *mapping;
    return false;
}

/* The loader's name may be empty, or relative to a directory that the program has left. */
static const char *path_of(uintptr_t address, const char *name)
{
    static char path[PATH_MAX];
    struct host_mapping mapping = {0};

    host_visit_mappings(address, keep_first, &mapping);
    if (host_mapping_name(&mapping, path, sizeof(path)))
        return path;
    return name[0] ? name : (const char *)getauxval(AT_EXECFN);
}

struct rules_module *rules_module_at(uintptr_t address)
{
    struct dl_find_object object;

    if (_dl_find_object((void *)address, &object))
        return NULL;
    const char *name = object.dlfo_link_map->l_name;
    struct rules_module wanted = {.next = modules,
                                  .bias = object.dlfo_link_map->l_addr,
                                  .name_hash = util_hash(UTIL_HASH_START, name, strlen(name))};

    find_build_id(&wanted, &object);
    for (struct rules_module *known = modules; known; known = known->next)
        if (known->bias == wanted.bias && known->name_hash == wanted.name_hash &&
            !memcmp(known->build_id, wanted.build_id, sizeof(wanted.build_id)))
            return known;

    const char *path = path_of(address, name);
    struct rules_module *module = rules_allocate(sizeof(*module) + strlen(path) + 1);
    if (!module)
        return NULL;
    *module = wanted;
    module->is_ours = rules_same_module((void *)address, &modules) || strstr(name, DEVICE_LIBRARY);
    module->is_libc = rules_same_module((void *)address, gnu_get_libc_version());
    memcpy(module->path, path, strlen(path) + 1);
    return modules = module;
}
