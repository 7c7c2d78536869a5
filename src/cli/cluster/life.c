/*
 * A cluster's start and end. The caller stays outside, and passes signals in. Its child is the
 * cluster's init: it builds the hosts, starts the command, and sends back its status. When init
 * ends, as it does when the caller dies, the kernel kills every process of the cluster.
 */
#include <fcntl.h>
#include <linux/capability.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include "cli/cluster/internal.h"
#include "common/util/clock.h"
#include "common/util/log.h"
#include "common/util/sys.h"

#define GRACE UTIL_SECOND /* between SIGTERM and SIGKILL */

/* What the command inherits from the caller, and init changes for itself. */
struct inheritance {
    sigset_t mask;
    struct sigaction on_child;
    struct rlimit files;
};

/*
 * Programs keep these across exec, for the cluster's namespaces alone: the first two to change
 * hosts, and the others to manage and watch the hosts' interfaces. Init keeps no more, since only
 * then may they open its descriptors.
 */
static void limit_capabilities(void)
{
    static const unsigned kept[] = {CAP_SYS_ADMIN, CAP_SYS_CHROOT, CAP_NET_ADMIN, CAP_NET_RAW};
    static const char step[] = "pass capabilities on";
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};

    cluster_must(syscall(SYS_capget, &header, sets), step);
    for (size_t i = 0; i < UTIL_COUNT(kept); i++)
        sets[0].inheritable |= 1U << kept[i];
    /* Root needs all its own to reach other users' files, and regains them at exec anyway. */
    if (geteuid() != 0) {
        sets[0].effective = sets[0].permitted = sets[0].inheritable;
        sets[1].effective = sets[1].permitted = 0;
    }
    cluster_must(syscall(SYS_capset, &header, sets), step);
    for (size_t i = 0; i < UTIL_COUNT(kept); i++)
        cluster_must(prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, kept[i], 0, 0), step);
}

static pid_t start_command(const struct cluster_plan *plan, const struct inheritance *inheritance)
{
    sigset_t early;

    sigpending(&early);
    pid_t pid = cluster_must(fork(), "start the command");

    /* The terminal's, while the hosts were being made. */
    if (pid && sigismember(&early, SIGINT))
        kill(pid, SIGINT);
    if (pid)
        return pid;
    setrlimit(RLIMIT_NOFILE, &inheritance->files);
    sigaction(SIGCHLD, &inheritance->on_child, NULL);
    sigprocmask(SIG_SETMASK, &inheritance->mask, NULL);
    _exit(plan->command(plan));
}

/* Reaps orphans and delivers the caller's signals, until the command ends. Returns its status. */
static int supervise(pid_t command, int caller, int children)
{
    for (;;) {
        struct pollfd sources[] = {{caller, POLLIN, 0}, {children, POLLIN, 0}};
        struct signalfd_siginfo info;
        int number, status;

        poll(sources, UTIL_COUNT(sources), -1);
        if (sources[0].revents) {
            if (util_read(caller, &number, sizeof(number)) != sizeof(number))
                _exit(1);
            kill(command, number);
        }
        util_read(children, &info, sizeof(info));
        for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;)
            if (ended == command)
                return status;
    }
}

/* Lets what is left, such as a server that is writing a file, end in order. */
static void end_the_rest(int children)
{
    uint64_t deadline = util_now() + GRACE;
    struct signalfd_siginfo info;

    /* From the first process of a PID namespace, -1 means the others in that namespace. */
    kill(-1, SIGTERM);
    kill(-1, SIGCONT);
    for (uint64_t now; (now = util_now()) < deadline;) {
        pid_t ended = waitpid(-1, NULL, WNOHANG);

        if (ended < 0)
            return;
        if (!ended)
            poll(&(struct pollfd){children, POLLIN, 0}, 1, (int)((deadline - now) / UTIL_MS) + 1);
        util_read(children, &info, sizeof(info));
    }
}

static _Noreturn void be_init(const struct cluster_plan *plan, struct inheritance *inheritance,
                              int caller)
{
    sigset_t child;
    int go;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getpid() != 1 || util_read(caller, &go, sizeof(go)) != sizeof(go))
        _exit(1);
    getrlimit(RLIMIT_NOFILE, &inheritance->files);
    setrlimit(RLIMIT_NOFILE,
              &(struct rlimit){inheritance->files.rlim_max, inheritance->files.rlim_max});
    cluster_keep_directory();
    cluster_build(plan);
    limit_capabilities();
    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    int children = cluster_must(signalfd(-1, &child, SFD_CLOEXEC | SFD_NONBLOCK), "await signals");
    int status = supervise(start_command(plan, inheritance), caller, children);

    util_send(caller, &status, sizeof(status), MSG_NOSIGNAL);
    end_the_rest(children);
    _exit(0);
}

/* Maps each id of ours to itself, which only root may. `file` is uid_map or gid_map. */
static int map_all(pid_t init, const char *file)
{
    char line[64], map[4096] = "";
    size_t used = 0;
    FILE *own = fopen(cluster_text("/proc/self/%s", file).text, "re");

    if (!own)
        return -1;
    while (used < sizeof(map) - sizeof(line) && fgets(line, sizeof(line), own)) {
        char *rest;
        unsigned long first = strtoul(line, &rest, 10);

        strtoul(rest, &rest, 10);
        used += (size_t)sprintf(map + used, "%lu %lu %lu\n", first, first, strtoul(rest, NULL, 10));
    }
    fclose(own);
    return cluster_write(cluster_text("/proc/%d/%s", init, file).text, map);
}

static int map_one(pid_t init, const char *file, unsigned id)
{
    return cluster_write(cluster_text("/proc/%d/%s", init, file).text,
                         cluster_text("%u %u 1", id, id).text);
}

static bool map_ids(pid_t init)
{
    if (map_all(init, "uid_map") && map_one(init, "uid_map", geteuid()))
        return false;
    return !map_all(init, "gid_map") ||
           (!cluster_write(cluster_text("/proc/%d/setgroups", init).text, "deny") &&
            !map_one(init, "gid_map", getegid()));
}

/* Returns the command's status, or -1 if init ends without one. */
static int relay_signals(int init, int signals)
{
    for (;;) {
        struct pollfd sources[] = {{init, POLLIN, 0}, {signals, POLLIN, 0}};
        struct signalfd_siginfo info;
        int status;

        poll(sources, UTIL_COUNT(sources), -1);
        if (sources[0].revents) {
            long length = util_read(init, &status, sizeof(status));

            /* This comes first, and once, if init has left a signal unread. */
            if (length != -ECONNRESET)
                return length == sizeof(status) ? status : -1;
        }
        /* The terminal signals the command itself, but for a hang-up. */
        if (util_read(signals, &info, sizeof(info)) == sizeof(info) && info.ssi_signo != SIGCHLD &&
            (info.ssi_code != SI_KERNEL || info.ssi_signo == SIGHUP || info.ssi_signo == SIGALRM))
            util_send(init, &info.ssi_signo, sizeof(int), MSG_NOSIGNAL);
    }
}

/* A shell inside cannot give the terminal back, since it cannot name our process group. */
static void take_terminal_back(void)
{
    sigset_t stop;

    sigemptyset(&stop);
    sigaddset(&stop, SIGTTOU);
    sigprocmask(SIG_BLOCK, &stop, NULL);
    pid_t holder = tcgetpgrp(STDIN_FILENO);

    if (holder > 0 && kill(-holder, 0) && errno == ESRCH)
        tcsetpgrp(STDIN_FILENO, getpgrp());
}

int cluster_run(const struct cluster_plan *plan)
{
    struct inheritance inheritance;
    sigset_t relayed;
    int ends[2], status = -1, end_of_init = 0;

    /* Job control stops and continues us along with the command. */
    sigfillset(&relayed);
    sigdelset(&relayed, SIGTSTP);
    sigdelset(&relayed, SIGTTIN);
    sigdelset(&relayed, SIGTTOU);
    sigprocmask(SIG_BLOCK, &relayed, &inheritance.mask);
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, &inheritance.on_child);
    int signals = cluster_must(signalfd(-1, &relayed, SFD_CLOEXEC | SFD_NONBLOCK), "await signals");

    cluster_must(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), "make a socket");
    pid_t init = cluster_must(
        syscall(SYS_clone, CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWNET | SIGCHLD, 0,
                0, 0, 0),
        "make namespaces");

    close(ends[init ? 1 : 0]);
    if (!init)
        be_init(plan, &inheritance, ends[1]);
    if (map_ids(init)) {
        util_send(ends[0], &(int){0}, sizeof(int), MSG_NOSIGNAL);
        status = relay_signals(ends[0], signals);
    } else {
        cluster_report("map the user into a namespace");
    }
    close(ends[0]);
    close(signals);
    waitpid(init, &end_of_init, 0);
    take_terminal_back();
    return status < 0 && WIFSIGNALED(end_of_init) ? end_of_init : status;
}
