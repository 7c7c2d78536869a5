/*
 * Who is the same user. A uid means something only within one user namespace: two rootless
 * containers both run as 0, and every user that a namespace does not map shows as one overflow uid.
 * Any thread may call these; they leave errno alone and are not cancellation points.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/*
 * What the parent user namespace calls this uid, for names that a user shares between a container
 * and its host. Namespaces that are nested deeper hide the rest, so a name proves nothing: check
 * the peer.
 */
uid_t host_outer_uid(uid_t uid);

/* Whether a uid that the kernel has reported stands for one user, and not for all unmapped ones. */
bool host_uid_is_mapped(uid_t uid);

/* Whether the other end of a connected Unix socket is this process's effective user. */
bool host_peer_is_own_user(int socket);

/* The same, or root of this process's user namespace. */
bool host_peer_is_trusted(int socket);

/*
 * A pidfd for the process that made the other end, whoever else has inherited that. Returns -ESRCH
 * if it has ended and been waited for, or another negative errno if it cannot be named.
 */
int host_peer_process(int socket);

/*
 * Takes an output file that is open as `fd` away from group and others, if `path` names a regular
 * file. Returns NULL, or why nothing private may be written to it. Unlike the rest, it sets errno.
 */
const char *host_make_private(int fd, const char *path);
