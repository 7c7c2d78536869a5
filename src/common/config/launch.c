/* The environment that puts a program on the device. */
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

bool config_find_library(struct config *config, char library[PATH_MAX])
{
    char command[PATH_MAX], folder[PATH_MAX];

    if (!realpath("/proc/self/exe", command))
        return config_fail(config, "cannot find the command's own file through /proc/self/exe: %s",
                           strerror(errno));
    snprintf(library, PATH_MAX, "%.4000s/" VERBENA_PRIVATE_DIR "/" CONFIG_LIBRARY,
             dirname(dirname(command)));
    if (access(library, R_OK) || !realpath(dirname(strcpy(command, library)), folder))
        return config_fail(config, "cannot read %s: %s; it comes with 'make install'", library,
                           strerror(errno));
    if (strpbrk(folder, LOADER_CHARACTERS) && !link_folder(config, folder))
        return false;
    snprintf(library, PATH_MAX, "%.4000s/" CONFIG_LIBRARY, folder);
    return true;
}

/* The libraries that are preloaded already, but for any copy of ours, and then `library`. */
static char *preload_list(const char *library)
{
    const char *old = getenv("LD_PRELOAD");
    char *list = NULL;
    size_t size;
    FILE *out = open_memstream(&list, &size);

    if (!out)
        return NULL;
    while (old && *(old += strspn(old, " :"))) {
        size_t length = strcspn(old, " :");

        if (!memmem(old, length, CONFIG_LIBRARY, strlen(CONFIG_LIBRARY)))
            fprintf(out, "%.*s:", (int)length, old);
        old += length;
    }
    fputs(library, out);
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

bool config_variables(struct config *config,
                      void (*visit)(const char *name, const char *value, void *context),
                      void *context)
{
    char library[PATH_MAX];

    if (!config_find_library(config, library))
        return false;
    char *preload = preload_list(library), *asan = asan_options();
    bool made = preload && asan;
    if (made) {
        visit("LD_PRELOAD", preload, context);
        visit("ASAN_OPTIONS", asan, context);
        config_visit_settings(config, visit, context);
    }
    free(preload);
    free(asan);
    return made || config_fail(config, "out of memory");
}

static void export_variable(const char *name, const char *value, void *failed)
{
    if (value ? setenv(name, value, 1) : unsetenv(name))
        *(bool *)failed = true;
}

bool config_export(struct config *config)
{
    bool failed = false;

    if (!config_variables(config, export_variable, &failed))
        return false;
    return !failed || config_fail(config, "out of memory");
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
