/* The environment that puts a program on the device, and under a watch layer. */
#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/config/internal.h"
#include "common/util/hash.h"

/* AddressSanitizer otherwise refuses to run unless its own library comes first. */
#define ASAN_SETTING "verify_asan_link_order=0"

/* LD_PRELOAD has no quoting: the loader splits it at these, or expands what follows. */
#define LOADER_CHARACTERS " :$"

/* Replaces `folder` with a link to it that the loader can spell, in a folder that only we write. */
static bool link_folder(struct config *config, char folder[PATH_MAX])
{
    char home[32], link[64], target[PATH_MAX];
    struct stat status;

    snprintf(home, sizeof(home), "/tmp/verbena-%u", geteuid());
    snprintf(link, sizeof(link), "%s/%016" PRIx64, home,
             util_hash(UTIL_HASH_START, folder, strlen(folder)));
    if (mkdir(home, 0755) == 0)
        chmod(home, 0755);
    bool ours = lstat(home, &status) == 0 && S_ISDIR(status.st_mode) &&
                status.st_uid == geteuid() && !(status.st_mode & (S_IWGRP | S_IWOTH));
    if (!ours || (symlink(folder, link) && errno != EEXIST) || !realpath(link, target) ||
        strcmp(target, folder) != 0)
        return config_fail(config,
                           "LD_PRELOAD cannot hold the space, colon or '$' in %s, and %s is not "
                           "ours to put a link in: install Verbena under a plainer path",
                           folder, home);
    snprintf(folder, PATH_MAX, "%s", link);
    return true;
}

static bool find_library(struct config *config, const char *name, char library[PATH_MAX])
{
    char command[PATH_MAX], folder[PATH_MAX];

    if (!realpath("/proc/self/exe", command))
        return config_fail(config, "cannot find the command's own file through /proc/self/exe: %s",
                           strerror(errno));
    snprintf(library, PATH_MAX, "%.4000s/" VERBENA_PRIVATE_DIR "/%s", dirname(dirname(command)),
             name);
    if (access(library, R_OK) || !realpath(dirname(strcpy(command, library)), folder))
        return config_fail(config, "cannot read %s: %s; it comes with 'make install'", library,
                           strerror(errno));
    if (strpbrk(folder, LOADER_CHARACTERS) && !link_folder(config, folder))
        return false;
    snprintf(library, PATH_MAX, "%.4000s/%s", folder, name);
    return true;
}

bool config_find_library(struct config *config, char library[PATH_MAX])
{
    return find_library(config, CONFIG_LIBRARY, library);
}

static bool holds(const char *text, size_t length, const char *name)
{
    return memmem(text, length, name, strlen(name));
}

static enum config_layer layer_in(const char *text, size_t length)
{
    if (holds(text, length, CONFIG_CHECK_LIBRARY))
        return CONFIG_CHECK;
    return holds(text, length, CONFIG_WATCH_LIBRARY) ? CONFIG_WATCH : CONFIG_NO_LAYER;
}

enum config_layer config_preloaded_layer(void)
{
    const char *list = getenv("LD_PRELOAD") ?: "";

    return layer_in(list, strlen(list));
}

/*
 * The libraries that are preloaded already, with these two in place of any copy of them. Either may
 * be empty, and then what is there stays. A layer goes straight before the device, or else last.
 */
static char *preload_list(const char *layer, const char *device)
{
    const char *old = getenv("LD_PRELOAD");
    int layer_length = (int)strlen(layer), device_length = (int)strlen(device);
    char *list = NULL;
    size_t size;
    FILE *out = open_memstream(&list, &size);

    if (!out)
        return NULL;
    while (old && *(old += strspn(old, " :"))) {
        size_t length = strcspn(old, " :");

        if (layer_in(old, length)) {
            layer = layer_length ? layer : old;
            layer_length = layer_length ?: (int)length;
        } else if (holds(old, length, CONFIG_LIBRARY)) {
            device = device_length ? device : old;
            device_length = device_length ?: (int)length;
        } else {
            fprintf(out, "%.*s:", (int)length, old);
        }
        old += length;
    }
    fprintf(out, "%.*s%s%.*s", layer_length, layer, layer_length && device_length ? ":" : "",
            device_length, device);
    fclose(out);
    return list;
}

static char *asan_options(void)
{
    const char *old = getenv("ASAN_OPTIONS");
    char *options;

    if (!old || !*old || strstr(old, ASAN_SETTING))
        return strdup(old && *old ? old : ASAN_SETTING);
    return asprintf(&options, ASAN_SETTING ":%s", old) < 0 ? NULL : options;
}

bool config_layer_variables(struct config *config, enum config_layer layer, bool on_device,
                            void (*visit)(const char *name, const char *value, void *context),
                            void *context)
{
    char front[PATH_MAX] = "", device[PATH_MAX] = "";
    const char *name = layer == CONFIG_CHECK ? CONFIG_CHECK_LIBRARY : CONFIG_WATCH_LIBRARY;

    if (layer && layer >= config_preloaded_layer() && !find_library(config, name, front))
        return false;
    if (on_device && !config_find_library(config, device))
        return false;
    char *preload = preload_list(front, device), *asan = asan_options();
    bool made = preload && asan;
    if (made) {
        visit("LD_PRELOAD", preload, context);
        visit("ASAN_OPTIONS", asan, context);
    }
    if (made && on_device)
        config_visit_settings(config, visit, context);
    free(preload);
    free(asan);
    return made || config_fail(config, "out of memory");
}

bool config_variables(struct config *config,
                      void (*visit)(const char *name, const char *value, void *context),
                      void *context)
{
    return config_layer_variables(config, CONFIG_NO_LAYER, true, visit, context);
}

static void export_variable(const char *name, const char *value, void *failed)
{
    if (value ? setenv(name, value, 1) : unsetenv(name))
        *(bool *)failed = true;
}

static bool export_variables(struct config *config, enum config_layer layer, bool on_device)
{
    bool failed = false;

    if (!config_layer_variables(config, layer, on_device, export_variable, &failed))
        return false;
    return !failed || config_fail(config, "out of memory");
}

bool config_export(struct config *config)
{
    return export_variables(config, CONFIG_NO_LAYER, true);
}

bool config_export_layer(struct config *config, enum config_layer layer)
{
    return export_variables(config, layer, false);
}

bool config_relaunch(struct config *config, char **argv)
{
    char command[PATH_MAX];
    size_t count = 0;

    if (config_preloaded())
        return true;
    if (!config_export(config))
        return false;
    while (argv[count])
        count++;
    char **words = calloc(count + 2, sizeof(*words));
    /* By its real name, so that the process keeps its own in ps. */
    if (words && realpath("/proc/self/exe", command)) {
        words[0] = program_invocation_name;
        memcpy(words + 1, argv, count * sizeof(*words));
        execv(command, words);
    }
    config_fail(config, "cannot start again on the device: %s", strerror(errno));
    free(words);
    return false;
}
