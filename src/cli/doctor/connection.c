/*
 * Connects through librdmacm and moves data, as a program under `verbena run` would. That needs the
 * library preloaded, so the trial runs in a second process of this command.
 */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/doctor/doctor.h"
#include "common/util/endpoint.h"

/* In the second process's environment. */
#define TRIAL_VARIABLE "VERBENA_DOCTOR_TRIAL"

enum {
    PATIENCE_SECONDS = 30,
    MESSAGE_SIZE = 64 * 1024,
};

/* The second process. It ends at the first failure, which also frees what it has made. */

static void require(bool passed, const char *step)
{
    if (passed)
        return;
    printf("%s: %s\n", step, strerror(errno));
    exit(EXIT_FAILURE);
}

/* Waits for an event of this type, and returns its id. */
static struct rdma_cm_id *await_event(struct rdma_event_channel *channel,
                                      enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;

    require(!rdma_get_cm_event(channel, &event), "rdma_get_cm_event");
    if (event->event != type) {
        printf("%s came with status %d, in place of %s\n", rdma_event_str(event->event),
               event->status, rdma_event_str(type));
        exit(EXIT_FAILURE);
    }
    struct rdma_cm_id *id = event->id;
    rdma_ack_cm_event(event);
    return id;
}

static struct rdma_cm_id *new_id(void)
{
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct rdma_cm_id *id;

    require(channel, "rdma_create_event_channel");
    require(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP), "rdma_create_id");
    return id;
}

static struct ibv_mr *equip(struct rdma_cm_id *id, void *buffer)
{
    struct ibv_qp_init_attr attr = {.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};

    require(!rdma_create_qp(id, NULL, &attr), "rdma_create_qp");
    struct ibv_mr *mr = rdma_reg_msgs(id, buffer, MESSAGE_SIZE);
    require(mr, "ibv_reg_mr");
    return mr;
}

static void await_success(int (*get)(struct rdma_cm_id *, struct ibv_wc *), struct rdma_cm_id *id,
                          const char *request)
{
    struct ibv_wc wc;

    require(get(id, &wc) == 1, "ibv_get_cq_event");
    if (wc.status) {
        printf("the %s failed: %s\n", request, ibv_wc_status_str(wc.status));
        exit(EXIT_FAILURE);
    }
}

static void connect_and_send(const struct in6_addr *address)
{
    static uint8_t sent[MESSAGE_SIZE], received[MESSAGE_SIZE];
    struct rdma_conn_param parameters = {.retry_count = 7, .rnr_retry_count = 7};
    struct rdma_cm_id *listener = new_id(), *active = new_id();
    struct sockaddr_storage local;

    util_socket_address(&local, address, 0);
    require(!rdma_bind_addr(listener, (struct sockaddr *)&local), "rdma_bind_addr");
    require(!rdma_listen(listener, 1), "rdma_listen");
    require(!rdma_resolve_addr(active, NULL, rdma_get_local_addr(listener), 1000),
            "rdma_resolve_addr");
    await_event(active->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    require(!rdma_resolve_route(active, 1000), "rdma_resolve_route");
    await_event(active->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    struct ibv_mr *source = equip(active, sent);
    require(!rdma_connect(active, &parameters), "rdma_connect");

    struct pollfd channels[] = {{listener->channel->fd, POLLIN, 0},
                                {active->channel->fd, POLLIN, 0}};
    if (poll(channels, UTIL_COUNT(channels), -1) > 0 && !channels[0].revents)
        await_event(active->channel, RDMA_CM_EVENT_CONNECT_REQUEST); /* reports the failure */
    struct rdma_cm_id *passive = await_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    struct ibv_mr *sink = equip(passive, received);
    require(!rdma_post_recv(passive, NULL, received, MESSAGE_SIZE, sink), "ibv_post_recv");
    require(!rdma_accept(passive, &parameters), "rdma_accept");
    await_event(active->channel, RDMA_CM_EVENT_ESTABLISHED);
    await_event(passive->channel, RDMA_CM_EVENT_ESTABLISHED);

    for (size_t i = 0; i < MESSAGE_SIZE; i++)
        sent[i] = (uint8_t)(i % 251 + 1);
    require(!rdma_post_send(active, NULL, sent, MESSAGE_SIZE, source, 0), "ibv_post_send");
    await_success(rdma_get_send_comp, active, "Send");
    await_success(rdma_get_recv_comp, passive, "receive");
    errno = EBADMSG;
    require(!memcmp(sent, received, MESSAGE_SIZE), "the bytes that arrived differ");
    require(!rdma_disconnect(active), "rdma_disconnect");
}

static struct in6_addr trial_address(const struct config *config)
{
    const struct in6_addr *chosen = config_address(config);

    return chosen ? *chosen : util_address_from_ipv4(&(uint32_t){htonl(INADDR_LOOPBACK)});
}

bool doctor_run_trial(const struct config *config)
{
    struct in6_addr address = trial_address(config);

    if (!getenv(TRIAL_VARIABLE))
        return false;
    alarm(PATIENCE_SECONDS);
    connect_and_send(&address);
    return true;
}

/* The first process */

/* Returns the trial's wait status, or a negative errno. */
static int spawn_trial(int output)
{
    char *words[] = {program_invocation_name, (char[]){"doctor"}, NULL};
    char command[PATH_MAX];
    posix_spawn_file_actions_t actions;
    pid_t pid;
    int status;

    if (output < 0 || !realpath("/proc/self/exe", command) || setenv(TRIAL_VARIABLE, "1", 1))
        return -errno;
    signal(SIGCHLD, SIG_DFL);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
    int error = posix_spawn(&pid, command, &actions, NULL, words, environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error)
        return -error;
    return waitpid(pid, &status, 0) < 0 ? -errno : status;
}

static void describe_failure(int status, int output, char *text, size_t size)
{
    ssize_t length = pread(output, text, size - 1, 0);

    text[UTIL_MAX(length, 0)] = '\0';
    text[strcspn(text, "\n")] = '\0';
    if (status < 0)
        snprintf(text, size, "the trial does not start: %s", strerror(-status));
    else if (WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM)
        snprintf(text, size, "it took more than %d s", PATIENCE_SECONDS);
    else if (WIFSIGNALED(status))
        snprintf(text, size, "the trial ended with the signal '%s'", strsignal(WTERMSIG(status)));
}

void doctor_check_connection(struct doctor *doctor)
{
    struct in6_addr address = trial_address(doctor->config);
    char text[512];

    /* What stands in the way has been said, and the trial would only meet it again. */
    if (doctor->problems)
        return;
    doctor->config->explain = false;
    int output = memfd_create("verbena-doctor", MFD_CLOEXEC);
    int status = config_export(doctor->config) ? spawn_trial(output) : -ENOMEM;
    if (status) {
        describe_failure(status, output, text, sizeof(text));
        doctor_say(doctor, DOCTOR_PROBLEM, "connect",
                   "mend that; rping under 'verbena run --explain' shows the same failure",
                   "librdmacm cannot connect and move data on %s: %s",
                   util_address_text(&address).text, text);
    } else {
        doctor_say(doctor, DOCTOR_OK, "connect", NULL,
                   "librdmacm connects on %s, and %d KiB arrive intact",
                   util_address_text(&address).text, MESSAGE_SIZE >> 10);
    }
    close(output);
}
