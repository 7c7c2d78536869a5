/*
 * usage: watch_loader (plugin | dlsym | dlvsym) LIBRARY
 *
 * Opens a device without being linked with libibverbs, and prints the library that then serves
 * ibv_post_send.
 */
#include <dlfcn.h>
#include <infiniband/verbs.h>

#include "harness/check.h"

static void *find(void *library, const char *how, const char *name)
{
    void *function =
        strcmp(how, "dlvsym") ? dlsym(library, name) : dlvsym(library, name, "IBVERBS_1.1");

    CHECK(function && !dlerror());
    return function;
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    void *library = dlopen(argv[2], RTLD_NOW | RTLD_LOCAL);
    struct ibv_context *context;
    Dl_info holder;

    CHECK(library);
    CHECK(!dlsym(library, "mlx5dv_create_qp") && dlerror());
    CHECK(dlsym(RTLD_NEXT, "puts") == dlsym(RTLD_DEFAULT, "puts"));
    if (!strcmp(argv[1], "plugin")) {
        context = ((struct ibv_context * (*)(void)) find(library, "dlsym", "open_first"))();
    } else {
        __typeof__(&ibv_get_device_list) list = find(library, argv[1], "ibv_get_device_list");
        __typeof__(&ibv_open_device) open_device = find(library, argv[1], "ibv_open_device");

        context = open_device(list(NULL)[0]);
    }
    CHECK(context && dladdr((void *)context->ops.post_send, &holder));
    puts(basename(holder.dli_fname));
    return 0;
}
