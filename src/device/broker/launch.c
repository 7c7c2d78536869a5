#include "device/broker/launch.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>

#include "common/host/user.h"
#include "common/util/apart.h"
#include "common/util/endpoint.h"
#include "common/util/sys.h"
#include "device/broker/holder.h"
#include "device/broker/protocol.h"

#define PROGRAM "verbena-broker"

enum {
    MAX_NAMESAKES = 1024,
};

struct launch {
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    char *arguments[3], *environment[2];
};

const char *broker_program(void)
{
    static char path[PATH_MAX + sizeof(PROGRAM)];
    Dl_info self;

    if (!path[0] && dladdr(path, &self)) {
        const char *slash = strrchr(self.dli_fname, '/');
        int length = slash ? (int)(slash + 1 - self.dli_fname) : 0;

        snprintf(path, sizeof(path), "%.*s" PROGRAM, length, self.dli_fname);
    }
    return path;
}

/* dladdr takes the loader's lock, which must never be waited for under the device's. */
static __attribute__((constructor)) void find_program(void)
{
    broker_program();
}

/* It runs apart, so that the broker is an orphan and no child of the program. */
static long spawn(void *argument)
{
    struct launch *launch = argument;
    pid_t broker;

    return -posix_spawn(&broker, launch->arguments[0], &launch->actions, &launch->attributes,
                        launch->arguments, launch->environment);
}

/* The variable by which this process may have found ISA-L, with its name; or NULL. */
static char *library_path(void)
{
    static const char name[] = "LD_LIBRARY_PATH=";

    for (char **variable = environ; variable && *variable; variable++)
        if (!strncmp(*variable, name, strlen(name)))
            return *variable;
    return NULL;
}

/* The broker gets the lock and the library path, and nothing else of this process. */
static int start(const struct in6_addr *scope, int lock)
{
    struct util_endpoint_text address = util_address_text(scope ? scope : &in6addr_any);
    struct launch launch = {.arguments = {(char *)broker_program(), scope ? address.text : NULL}};
    sigset_t all, none;

    launch.environment[0] = library_path();
    sigfillset(&all);
    sigemptyset(&none);
    posix_spawnattr_init(&launch.attributes);
    posix_spawnattr_setsigdefault(&launch.attributes, &all);
    posix_spawnattr_setsigmask(&launch.attributes, &none);
    posix_spawnattr_setflags(&launch.attributes,
                             POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_init(&launch.actions);
    int error = -posix_spawn_file_actions_adddup2(&launch.actions, lock, BROKER_LOCK_FD);
    if (!error)
        error = (int)util_run_apart(spawn, &launch);
    posix_spawn_file_actions_destroy(&launch.actions);
    posix_spawnattr_destroy(&launch.attributes);
    return error;
}

/*
 * The default label is the same for two users whose namespaces are nested, and differs for one user
 * inside and outside such a namespace. So look for a broker that is ours, or else for a free name.
 */
uint64_t broker_choose_label(const struct in6_addr *scope)
{
    uint64_t label = host_outer_uid(geteuid());
    struct broker_survey survey = broker_survey(scope);

    for (unsigned tries = 0; survey.others && !survey.own && tries < MAX_NAMESAKES; tries++) {
        struct util_unix_name name = broker_lock_name(label, scope);
        int fd = broker_connect(&name);
        bool foreign = fd == -EACCES;

        util_close(&fd);
        if (!foreign)
            break;
        label += UINT64_C(1) << 32;
    }
    return survey.own ? survey.label : label;
}

int broker_reach(uint64_t label, const struct in6_addr *scope)
{
    struct util_unix_name name = broker_lock_name(label, scope);
    int fd = broker_connect(&name);

    if (fd != -ECONNREFUSED)
        return fd == -EAGAIN ? -EINPROGRESS : fd;
    /* Whoever gets the name starts the broker, and others can queue on it meanwhile. */
    int lock = util_unix_bind(SOCK_SEQPACKET, &name);
    if (lock < 0)
        return lock == -EADDRINUSE ? -EINPROGRESS : lock;
    fd = listen(lock, SOMAXCONN) ? -errno : broker_connect(&name);
    int error = fd < 0 ? fd : start(scope, lock);
    util_close(&lock);
    if (!error)
        return fd;
    util_close(&fd);
    return error;
}
