/*
 * usage: preload_loader verbs LIBRARY [SYMBOL@VERSION...] | preload_loader plugin LIBRARY
 *
 * Loads a library at run time, and prints the name of the first device.
 */
#include <dlfcn.h>
#include <err.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <string.h>

static void *find(void *library, const char *name, const char *version)
{
    void *symbol = version ? dlvsym(library, name, version) : dlsym(library, name);

    if (!symbol)
        errx(1, "%s", dlerror());
    return symbol;
}

#define VERB(name) ((__typeof__(&(name)))find(library, #name, "IBVERBS_1.1"))

int main(int argc, char **argv)
{
    if (argc < 3)
        errx(2, "wrong usage");
    void *library = dlopen(argv[2], RTLD_NOW);
    if (!library)
        errx(1, "%s", dlerror());
    if (!strcmp(argv[1], "plugin")) {
        puts(((const char *(*)(void))find(library, "plugin_device", NULL))());
        return 0;
    }
    for (int i = 3; i < argc; i++) {
        const char *name = strsep(&argv[i], "@");

        find(library, name, argv[i]);
    }
    struct ibv_device **list = VERB(ibv_get_device_list)(NULL);
    struct ibv_context *context = list && list[0] ? VERB(ibv_open_device)(list[0]) : NULL;
    if (!context)
        errx(1, "no device");
    puts(VERB(ibv_get_device_name)(list[0]));
    VERB(ibv_close_device)(context);
    VERB(ibv_free_device_list)(list);
    return dlclose(library);
}
