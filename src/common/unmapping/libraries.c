/* The libraries that a dlclose unmaps. */
#include <link.h>
#include <stdlib.h>

#include "common/unmapping/internal.h"

struct object {
    struct object *next;
    uintptr_t start, end;
    bool stays;
};

struct survey {
    const struct unmapping *loss;
    struct object *list;
};

static struct object extent_of(const struct dl_phdr_info *info)
{
    struct object object = {.start = UINTPTR_MAX};

    for (const ElfW(Phdr) *part = info->dlpi_phdr; part < info->dlpi_phdr + info->dlpi_phnum;
         part++)
        if (part->p_type == PT_LOAD) {
            object.start = UTIL_MIN(object.start, info->dlpi_addr + part->p_vaddr);
            object.end = UTIL_MAX(object.end, info->dlpi_addr + part->p_vaddr + part->p_memsz);
        }
    return object;
}

static int list_if_it_matters(struct dl_phdr_info *info, size_t size UTIL_UNUSED, void *context)
{
    struct survey *survey = context;
    struct object object = extent_of(info), *copy;

    if (object.end && survey->loss->matters(object.start, object.end - object.start) &&
        (copy = malloc(sizeof(*copy)))) {
        object.next = survey->list;
        *copy = object;
        survey->list = copy;
    }
    return 0;
}

static int note_staying(struct dl_phdr_info *info, size_t size UTIL_UNUSED, void *list)
{
    struct object loaded = extent_of(info);

    for (struct object *object = list; object; object = object->next)
        object->stays |= object->start == loaded.start && object->end == loaded.end;
    return 0;
}

int unmapping_dlclose(struct unmapping *loss, int (*next)(void *handle), void *handle)
{
    struct survey survey = {.loss = loss};

    dl_iterate_phdr(list_if_it_matters, &survey);
    int result = next(handle);
    if (survey.list)
        dl_iterate_phdr(note_staying, survey.list);
    for (struct object *object; (object = survey.list); free(object)) {
        if (!object->stays)
            unmapping_take(loss, object->start, object->end - object->start);
        survey.list = object->next;
    }
    return result;
}
