/* Moving between the hosts of a cluster. */
#include <fcntl.h>
#include <limits.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "cli/cluster/internal.h"
#include "common/util/sys.h"

#define VARIABLES HOST_CLUSTER_FOLDER "/variables"

static struct {
    int fd;
    char path[PATH_MAX];
} directory = {.fd = -1};

void cluster_keep_directory(void)
{
    if (directory.fd >= 0)
        return;
    directory.fd = open(".", O_PATH | O_CLOEXEC);
    if (!getcwd(directory.path, sizeof(directory.path)))
        directory.path[0] = '\0';
}

static bool exists(unsigned host)
{
    struct stat link;

    return !lstat(cluster_text(CLUSTER_NAMESPACE, host, "net").text, &link);
}

unsigned cluster_count_hosts(void)
{
    unsigned count = 0;

    while (exists(count + 1))
        count++;
    return count;
}

unsigned cluster_find_host(const char *name)
{
    struct addrinfo *found;

    if (getaddrinfo(name, NULL, &(struct addrinfo){.ai_family = AF_INET}, &found))
        return 0;
    struct in6_addr address = util_address_of(found->ai_addr, NULL);
    unsigned host = address.s6_addr[12] == IN_LOOPBACKNET ? host_cluster_self()
                                                          : host_cluster_port_at(&address).host;

    freeaddrinfo(found);
    return exists(host) ? host : 0;
}

int cluster_enter(unsigned host)
{
    static const char *const kinds[] = CLUSTER_NAMESPACES;

    cluster_keep_directory();
    for (size_t i = 0; i < UTIL_COUNT(kinds); i++) {
        int fd = open(cluster_text(CLUSTER_NAMESPACE, host, kinds[i]).text, O_RDONLY | O_CLOEXEC);
        bool entered = fd >= 0 && !setns(fd, 0);

        util_close(&fd);
        if (!entered)
            return -errno;
    }
    if (getenv("HOSTNAME"))
        setenv("HOSTNAME", cluster_text(CLUSTER_HOST_NAME, host).text, 1);
    /* The descriptor serves for a directory that its path does not lead to. */
    if (chdir(directory.path) && directory.fd >= 0 && fchdir(directory.fd))
        return -errno;
    return 0;
}

int cluster_save_variable(const char *name, const char *value)
{
    FILE *file = fopen(VARIABLES, "ae");

    if (!file)
        return -errno;
    fprintf(file, "%s=%s%c", name, value, '\0');
    return fchmod(fileno(file), 0644) | fclose(file) ? -errno : 0;
}

int cluster_restore_variables(void)
{
    FILE *file = fopen(VARIABLES, "re");
    char *entry = NULL;
    size_t room = 0;

    if (!file)
        return -errno;
    while (getdelim(&entry, &room, '\0', file) > 0) {
        char *value = entry;
        const char *name = strsep(&value, "=");

        if (value)
            setenv(name, value, 0);
    }
    free(entry);
    fclose(file);
    return 0;
}

void cluster_offer_launcher(void)
{
    /* Open MPI 4, Open MPI 5 and MPICH */
    static const char *const names[] = {"OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent",
                                        "HYDRA_LAUNCHER_EXEC"};
    const char *old = getenv("PATH") ?: "/bin:/usr/bin";
    char *path;

    for (size_t i = 0; i < UTIL_COUNT(names); i++)
        setenv(names[i], CLUSTER_LAUNCHER, 0);
    if (strstr(old, CLUSTER_BIN) || asprintf(&path, "%s:" CLUSTER_BIN, old) < 0)
        return;
    setenv("PATH", path, 1);
    free(path);
}
