/* Each host's namespaces, and the files by which programs tell one machine from another. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "cli/cluster/internal.h"
#include "common/util/memory.h"
#include "common/util/random.h"
#include "common/util/sys.h"

#define STEP "prepare the cluster's files"

enum {
    FIRST_HELD_FD = 32, /* leaves the command some to start with, however low its limit */
};

/* The descriptor stays open, and keeps the namespace alive. */
static int hold_namespace(const char *kind)
{
    static const char step[] = "hold a namespace open";
    int fd = cluster_must(open(cluster_text("/proc/self/ns/%s", kind).text, O_RDONLY), step);
    int held = cluster_must(fcntl(fd, F_DUPFD_CLOEXEC, FIRST_HELD_FD), step);

    close(fd);
    return held;
}

/* Mounts proc or sysfs afresh. The kernel refuses flags that are looser than the old mount's. */
static void mount_again(const char *type, const char *path)
{
    struct cluster_text step = cluster_text("mount %s", path);
    struct statvfs old;

    cluster_must(statvfs(path, &old), step.text);
    unsigned long flags = MS_NOSUID | MS_NODEV | MS_NOEXEC |
                          (old.f_flag & (ST_RDONLY | ST_NOATIME | ST_NODIRATIME)) |
                          (old.f_flag & (ST_NOATIME | ST_RELATIME) ? 0 : MS_STRICTATIME);

    cluster_must(mount(type, path, type, flags, NULL), step.text);
}

/* Brings back a folder that a later mount has hidden, and closes `folder`. */
static void uncover(int folder, const char *path)
{
    cluster_must(
        mount(cluster_text("/proc/self/fd/%d", folder).text, path, NULL, MS_BIND | MS_REC, NULL),
        cluster_text("mount %s", path).text);
    close(folder);
}

/* Shows `text` in place of a file, if the machine has that file. */
static void cover(const char *path, const char *text)
{
    static const char source[] = HOST_CLUSTER_FOLDER "/cover";
    static unsigned count;
    struct cluster_text file = cluster_text("%s-%u", source, count++);

    if (access(path, F_OK))
        return;
    cluster_must(cluster_write(file.text, text), STEP);
    cluster_must(mount(file.text, path, NULL, MS_BIND, NULL), cluster_text("mount %s", path).text);
}

static void mount_private_folder(void)
{
    cluster_must(mount("tmpfs", CLUSTER_PRIVATE_FOLDER, "tmpfs", MS_NOSUID | MS_NODEV, "mode=1777"),
                 "mount " CLUSTER_PRIVATE_FOLDER);
    cluster_must(mkdir(HOST_CLUSTER_FOLDER, 0755), STEP);
}

static void name_hosts(const struct cluster_plan *plan)
{
    char *text;
    size_t size;
    FILE *out = util_need(open_memstream(&text, &size));

    fputs("127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n", out);
    for (unsigned rail = 0; rail < plan->rails; rail++)
        for (unsigned host = 1; host <= plan->hosts; host++) {
            struct in6_addr address = host_cluster_address((struct host_cluster_port){host, rail});

            fputs(util_address_text(&address).text, out);
            if (rail == 0)
                fprintf(out, " " CLUSTER_HOST_NAME, host);
            fprintf(out, " " CLUSTER_HOST_NAME "-" CLUSTER_INTERFACE_NAME "\n", host, rail);
        }
    fclose(out);
    cover("/etc/hosts", text);
    free(text);
}

/* The machine's resolver daemons know nothing of these hosts, and would ask its network. */
static void resolve_by_file(void)
{
    char *text, *line = NULL;
    size_t size, room = 0;
    FILE *in = fopen("/etc/nsswitch.conf", "re"), *out = util_need(open_memstream(&text, &size));

    fputs("hosts: files\n", out);
    while (in && getline(&line, &room, in) > 0)
        if (strncmp(line + strspn(line, " \t"), "hosts", strlen("hosts")) != 0)
            fputs(line, out);
    if (in)
        fclose(in);
    fclose(out);
    cover("/etc/nsswitch.conf", text);
    cover("/var/run/nscd/socket", "");
    free(line);
    free(text);
}

/* Some launchers take a program in place of ssh, but no arguments for it. */
static void add_commands(void)
{
    char command[PATH_MAX];

    cluster_must(realpath("/proc/self/exe", command) ? 0 : -1, "find the command's own file");
    cluster_must(mkdir(CLUSTER_BIN, 0755), STEP);
    cluster_must(symlink(command, CLUSTER_BIN "/verbena"), STEP);
    cluster_must(cluster_write(CLUSTER_LAUNCHER,
                               "#!/bin/sh\nexec " CLUSTER_BIN "/verbena on --shell \"$@\"\n"),
                 STEP);
    cluster_must(chmod(CLUSTER_LAUNCHER, 0755), STEP);
}

/*
 * Programs name files in /tmp by host name and pid, and every cluster has the same host names. So
 * its pids start at random, where the kernel allows that.
 */
static void scatter_pids(void)
{
    cluster_write("/proc/sys/kernel/ns_last_pid",
                  cluster_text("%" PRIu64, 1000 + util_random() % 30000).text);
}

/* UCX and NCCL take two processes with one boot id for neighbours that can share memory. */
static void give_identity(unsigned host)
{
    struct cluster_text name = cluster_text(CLUSTER_HOST_NAME, host);
    struct cluster_text id =
        cluster_text("%016" PRIx64 "%016" PRIx64 "\n", util_random(), util_random());

    cluster_must(sethostname(name.text, strlen(name.text)), "name a host");
    cover("/etc/hostname", cluster_text("%s\n", name.text).text);
    cover("/etc/machine-id", id.text);
    cover("/proc/sys/kernel/random/boot_id",
          cluster_text("%.8s-%.4s-%.4s-%.4s-%s", id.text, id.text + 8, id.text + 12, id.text + 16,
                       id.text + 20)
              .text);
}

static void publish(unsigned host)
{
    static const char *const kinds[] = CLUSTER_NAMESPACES;
    struct stat network;

    for (size_t i = 0; i < UTIL_COUNT(kinds); i++)
        cluster_must(symlink(cluster_text("/proc/1/fd/%d", hold_namespace(kinds[i])).text,
                             cluster_text(CLUSTER_NAMESPACE, host, kinds[i]).text),
                     STEP);
    cluster_must(stat("/proc/self/ns/net", &network), STEP);
    cluster_must(symlink(cluster_text("%u", host).text,
                         cluster_text(HOST_CLUSTER_MEMBER, (uintmax_t)network.st_ino).text),
                 STEP);
}

static void make_host(unsigned host)
{
    cluster_must(unshare(CLONE_NEWNET | CLONE_NEWNS | CLONE_NEWUTS | CLONE_NEWIPC),
                 "make a host's namespaces");
    int shared = cluster_must(open(HOST_CLUSTER_FOLDER, O_PATH | O_CLOEXEC), STEP);
    int cgroups = open("/sys/fs/cgroup", O_PATH | O_CLOEXEC);

    mount_private_folder();
    uncover(shared, HOST_CLUSTER_FOLDER);
    mount_again("sysfs", "/sys");
    if (cgroups >= 0)
        uncover(cgroups, "/sys/fs/cgroup");
    give_identity(host);
    publish(host);
}

void cluster_build(const struct cluster_plan *plan)
{
    mode_t mask = umask(022);

    mount_again("proc", "/proc");
    mount_private_folder();
    cluster_must(chmod(HOST_CLUSTER_FOLDER, 01777), STEP); /* for the devices' sockets */
    name_hosts(plan);
    resolve_by_file();
    add_commands();
    scatter_pids();
    hold_namespace("net");
    int common = hold_namespace("mnt");
    struct mnl_socket *to_switch = cluster_make_switch(plan);

    for (unsigned host = 1; host <= plan->hosts; host++) {
        cluster_must(setns(common, CLONE_NEWNS), "enter a mount namespace");
        make_host(host);
        cluster_plug_in(plan, to_switch, host);
    }
    cluster_await_switch(plan, to_switch);
    umask(mask);
}
