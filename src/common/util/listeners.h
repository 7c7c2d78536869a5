#pragma once

#include "common/util/unix.h"

/*
 * The abstract Unix sockets of this network namespace that listen under a name with this prefix.
 * Returns how many there are, or a negative errno. The caller frees *names.
 */
int util_unix_listeners(const char *prefix, struct util_unix_name **names);
