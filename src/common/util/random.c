#include "common/util/random.h"

#include "common/util/sys.h"

uint64_t util_random(void)
{
    uint64_t value = 0;

    while (util_syscall(SYS_getrandom, (long)&value, sizeof(value), 0, 0, 0) == -EINTR)
        ;
    return value;
}
