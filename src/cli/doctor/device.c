/* Tries the device itself: the library, the broker and UDP port 4791. */
#include <dlfcn.h>
#include <errno.h>
#include <glob.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cli/doctor/doctor.h"
#include "common/util/proc.h"
#include "common/util/text.h"

#define ROCE_PORT_IN_TABLE ":12B7"
#define VERB(name) ((__typeof__(&(name)))dlsym(library, #name))

/* Returns 0 or an errno. */
static int try_qp(void *library, struct ibv_context *context)
{
    struct ibv_pd *pd = VERB(ibv_alloc_pd)(context);
    struct ibv_cq *cq = pd ? VERB(ibv_create_cq)(context, 2, NULL, NULL, 0) : NULL;
    struct ibv_qp_init_attr attr = {
        .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = cq ? VERB(ibv_create_qp)(pd, &attr) : NULL;
    int error = qp ? 0 : errno;

    if (qp)
        VERB(ibv_destroy_qp)(qp);
    if (cq)
        VERB(ibv_destroy_cq)(cq);
    if (pd)
        VERB(ibv_dealloc_pd)(pd);
    return error;
}

static int try_device(void *library)
{
    struct ibv_device **list = VERB(ibv_get_device_list)(NULL);
    struct ibv_context *context = list ? VERB(ibv_open_device)(list[0]) : NULL;
    int error = context ? try_qp(library, context) : errno;

    if (context)
        VERB(ibv_close_device)(context);
    if (list)
        VERB(ibv_free_device_list)(list);
    return error;
}

/* Also keeps the first line that the device prints. */
static int try_quietly(void *library, char *line, size_t size)
{
    int saved = dup(STDERR_FILENO), sink = memfd_create("verbena-doctor", MFD_CLOEXEC);

    dup2(sink, STDERR_FILENO);
    int error = try_device(library);
    dup2(saved, STDERR_FILENO);
    ssize_t length = pread(sink, line, size - 1, (off_t)strlen("verbena: "));
    line[UTIL_MAX(length, 0)] = '\0';
    line[strcspn(line, "\n")] = '\0';
    close(saved);
    close(sink);
    return error;
}

static bool find_socket(const char *table, char uid[16], char inode[24])
{
    char line[512], local[64];
    FILE *file = fopen(table, "re");
    bool found = false;

    while (file && !found && fgets(line, sizeof(line), file))
        found =
            sscanf(line, "%*s %63s %*s %*s %*s %*s %*s %15s %*s %23s", local, uid, inode) == 3 &&
            strstr(local, ROCE_PORT_IN_TABLE);
    if (file)
        fclose(file);
    return found;
}

/* The pid of a process that we may look into and that has the socket, or 0. */
static long find_process(const char *inode)
{
    char wanted[48], target[48];
    glob_t links;
    long pid = 0;
    int length = snprintf(wanted, sizeof(wanted), "socket:[%s]", inode);

    if (glob("/proc/[0-9]*/fd/*", GLOB_NOSORT, NULL, &links))
        return 0;
    for (size_t i = 0; i < links.gl_pathc && !pid; i++)
        if (readlink(links.gl_pathv[i], target, sizeof(target)) == length &&
            !memcmp(target, wanted, (size_t)length))
            pid = strtol(links.gl_pathv[i] + strlen("/proc/"), NULL, 10);
    globfree(&links);
    return pid;
}

static void describe_holder(char *text, size_t size)
{
    char uid[16], inode[24], command[32];

    if (!find_socket("/proc/net/udp", uid, inode) && !find_socket("/proc/net/udp6", uid, inode)) {
        snprintf(text, size, "something that /proc/net/udp does not list");
        return;
    }
    long pid = find_process(inode);

    if (util_read_file(command, sizeof(command), "/proc/%ld/comm", pid))
        snprintf(text, size, "%s (pid %ld, uid %s)", command, pid, uid);
    else if (!access("/sys/module/rdma_rxe", F_OK) && !strcmp(uid, "0"))
        snprintf(text, size, "root or the kernel, whose rdma_rxe module is loaded");
    else
        snprintf(text, size, "a process of uid %s", uid);
}

static bool load_library(struct doctor *doctor)
{
    struct config *config = doctor->config;
    char path[PATH_MAX];

    /* The trial leaves no files and suffers no faults, but needs the port. */
    config->capture[0] = config->log[0] = config->fault[0] = '\0';
    config->wire = config->explain = true;
    if (!config_find_library(config, path) || !config_export(config)) {
        doctor_say(doctor, DOCTOR_PROBLEM, "library",
                   "keep bin/ and lib/verbena/ side by side, where this user can read them", "%s",
                   config->problem);
        return false;
    }
    doctor->library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!doctor->library) {
        doctor_say(doctor, DOCTOR_PROBLEM, "library",
                   "install what it lacks (ISA-L is libisal2 on Debian), or build it again here",
                   "%s", dlerror());
        return false;
    }
    doctor_say(doctor, DOCTOR_OK, "library", NULL, "%s loads", path);
    return true;
}

void doctor_check_device(struct doctor *doctor)
{
    char text[1024];

    if (!load_library(doctor))
        return;
    int error = try_quietly(doctor->library, text, sizeof(text));
    if (error == EADDRINUSE) {
        describe_holder(text, sizeof(text));
        doctor_say(doctor, DOCTOR_PROBLEM, "port",
                   "give each side its own --address, use a network namespace (unshare -rn), or "
                   "use --transport iwarp",
                   "UDP port 4791 is taken by %s, so RoCE works only within this host, without "
                   "--wire",
                   text);
    } else if (error) {
        doctor_say(doctor, DOCTOR_PROBLEM, "device",
                   "mend that; 'verbena run --explain -- ibv_rc_pingpong' shows the same failure",
                   "cannot make a QP: %s", text[0] ? text : strerror(error));
    } else {
        doctor_say(doctor, DOCTOR_OK, "device", NULL, "%s opens and makes a QP",
                   config_device_name(doctor->config));
        if (doctor->config->transport == CONFIG_ROCE)
            doctor_say(doctor, DOCTOR_OK, "port", NULL, "UDP port 4791 is ours to use");
    }
}
