/* Preloaded, it makes RTLD_NEXT find the oldest version of a function, as glibc did until 2.36. */
#include <dlfcn.h>
#include <stddef.h>

void *dlsym(void *handle, const char *name)
{
    static const char *const versions[] = {"GLIBC_2.2.5", "GLIBC_2.3",  "GLIBC_2.3.4", "GLIBC_2.4",
                                           "GLIBC_2.7",   "GLIBC_2.9",  "GLIBC_2.17",  "GLIBC_2.28",
                                           "GLIBC_2.33",  "GLIBC_2.34", NULL};
    void *volatile found = NULL;

    for (size_t i = 0; !found && versions[i]; i++)
        found = dlvsym(handle, name, versions[i]);
    return found;
}
