#include <dlfcn.h>

#include "common/notice/notice.h"

#define SPELL(name) #name
#define NAME_OF(macro) SPELL(macro)

const struct notice_device *notice_find_device(void)
{
    const struct notice_device *device = dlsym(RTLD_DEFAULT, NAME_OF(NOTICE_DEVICE));

    if (!device)
        dlerror(); /* the program must not find our failure there */
    return device;
}
