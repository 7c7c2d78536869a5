/*
 * roce_ending OWN SERVER PORT (HOW | client [SILENT...]): a ping-pong, in which ACKs come to be
 * delayed. The server receives the last Send and ends at once, in the way HOW. The client expects
 * every Send to succeed, even while long Writes to the SILENT addresses wait to time out.
 */
#include <signal.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "../verbs/rig/rig.h"

enum {
    ROUNDS = 300,
    LONG_WRITE = 256 * 1024,
};

/* It spins, since a program that waits has its delayed ACK sent. */
static void receive(const struct end *end)
{
    uint64_t deadline = util_now() + RIG_PATIENCE;
    struct ibv_wc wc;

    while (ibv_poll_cq(end->recv_cq, 1, &wc) != 1)
        CHECK(util_now() < deadline);
    EQUAL(wc.status, IBV_WC_SUCCESS);
}

/* The one that this process is connected to. */
static void pause_broker(void)
{
    for (int fd = 0; fd < 100; fd++) {
        struct sockaddr_un name = {0};
        socklen_t length = sizeof(name) - 1;
        struct ucred peer;

        if (getpeername(fd, (struct sockaddr *)&name, &length) ||
            strncmp(name.sun_path + 1, "verbena-broker-", strlen("verbena-broker-")) != 0)
            continue;
        /* An early connection names the process that started the broker. */
        int fresh = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);

        OK(connect(fresh, (struct sockaddr *)&name, length));
        OK(getsockopt(fresh, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)}));
        CHECK(peer.pid > 0);
        OK(kill(peer.pid, SIGSTOP));
        return;
    }
    HERE(rig_fail("found no broker"));
}

static void prepare(const char *how, int control)
{
    if (!strcmp(how, "kill-unbrokered"))
        pause_broker();
    if (strcmp(how, "no-descriptors") != 0)
        return;
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){100, 100}));
    while (dup(control) >= 0)
        continue;
}

static void end_by(const char *how)
{
    /* As while it dumps core: it answers nothing, and its descriptors stay open. */
    if (!strcmp(how, "stop"))
        raise(SIGSTOP);
    if (!strcmp(how, "no-descriptors"))
        _exit(0); /* a sanitizer's work at exit needs some */
    if (!strncmp(how, "kill", strlen("kill")))
        raise(SIGKILL);
    if (!strcmp(how, "exec"))
        execlp("true", "true", NULL);
    if (!strcmp(how, "syscall"))
        syscall(SYS_exit_group, 0);
    exit(0);
}

static void write_to_silent(const char *address, struct ibv_cq *cq)
{
    struct end *end = rig_end(SETUP(.size = LONG_WRITE, .send_cq = cq, .timeout = 14));

    rig_connect(end,
                (struct card){.gid = rig_parse_gid(address), .qp = 0xfe0002, .mtu = IBV_MTU_1024});
    POST(end, RDMA_WRITE, .length = LONG_WRITE);
}

int main(int argc, char **argv)
{
    CHECK(argc >= 5);
    const char *how = strcmp(argv[4], "client") != 0 ? argv[4] : NULL;
    int control = how ? rig_accept(rig_listen(argv[2], argv[3])) : rig_dial(argv[2], argv[3]);

    rig_open(argv[1]);
    struct end *end = rig_end(SETUP(.depth = ROUNDS + 2, .timeout = 16));
    rig_connect_over(control, end);
    for (int i = 0; i <= ROUNDS; i++)
        RECEIVE(end, .length = 8);
    struct ibv_cq *silent_cq = rig_cq(argc, NULL);
    rig_meet(control);
    if (how)
        prepare(how, control);
    rig_meet(control);
    for (int i = 5; i < argc; i++)
        write_to_silent(argv[i], silent_cq);
    for (int i = 0; i < ROUNDS; i++) {
        if (how)
            receive(end);
        POST(end, SEND, .length = 8);
        if (!how)
            receive(end);
        SENT(end, 0, SUCCESS);
    }
    if (how) {
        receive(end);
        end_by(how);
    }
    POST(end, SEND, .length = 8);
    SENT(end, 0, SUCCESS);
    for (int i = 5; i < argc; i++)
        rig_expect(silent_cq, 0, IBV_WC_RETRY_EXC_ERR);
    return 0;
}
