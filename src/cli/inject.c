/* verbena inject: gives faults to running programs. */
#include <getopt.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "cli/cli.h"
#include "common/host/user.h"
#include "common/util/clock.h"
#include "common/util/listeners.h"
#include "common/util/proc.h"
#include "common/util/sys.h"
#include "common/util/text.h"
#include "device/fault/message.h"

#define PATIENCE (10 * UTIL_SECOND)

enum {
    BATCH = 256, /* programs that are asked at once */
    MAX_QP_NUMBER = 0xffffff,
    RECHECK_MS = 100,
};

struct program {
    struct util_unix_name name;
    pid_t pid;
};

struct injection {
    struct fault_request request;
    pid_t pid; /* or 0 for all */

    unsigned count; /* programs that have yet to answer */
    struct program programs[BATCH];
    struct pollfd connections[BATCH];

    unsigned done, failed, lacking_qp;
    struct fault_problem lacking_device; /* what a program without the device said */
    bool foreign;                        /* `pid` is another user's */
};

static bool is_stopped(pid_t pid)
{
    return util_process_state(pid, NULL) == 'T';
}

static void fail(struct injection *injection, pid_t pid, const char *what)
{
    injection->failed++;
    cli_fail("process %d %s", pid, what);
}

static void fail_as_stopped(struct injection *injection, pid_t pid)
{
    fail(injection, pid, "is stopped, and was given nothing; continue it with kill -CONT first");
}

/* Sends the request, if the program is one that it is meant for. */
static void ask(struct injection *injection, struct util_unix_name name)
{
    int fd = util_unix_connect(SOCK_SEQPACKET, &name);
    struct ucred peer = {.uid = (uid_t)-1};

    if (fd < 0) {
        /* One that refuses has ended. Any user can fill a backlog, so that tells of none of ours.
         */
        if (fd != -ECONNREFUSED && fd != -EAGAIN && !injection->failed++)
            cli_fail("cannot reach a program: %s", strerror(-fd));
        return;
    }
    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)});
    bool allowed = host_peer_is_own_user(fd) || (geteuid() == 0 && host_uid_is_mapped(peer.uid));

    if (injection->pid && peer.pid != injection->pid) {
        /* Not the one. */
    } else if (!allowed) {
        injection->foreign = injection->pid != 0;
    } else if (is_stopped(peer.pid)) {
        fail_as_stopped(injection, peer.pid);
    } else if (util_send(fd, &injection->request, sizeof(injection->request), MSG_NOSIGNAL) > 0) {
        injection->programs[injection->count] = (struct program){name, peer.pid};
        injection->connections[injection->count++] = (struct pollfd){.fd = fd, .events = POLLIN};
        return;
    }
    util_close(&fd);
}

/* A program drops a request whose connection has been closed. */
static void hang_up(struct injection *injection, unsigned index)
{
    util_close(&injection->connections[index].fd);
    injection->count--;
    injection->connections[index] = injection->connections[injection->count];
    injection->programs[index] = injection->programs[injection->count];
}

static void take_reply(struct injection *injection, unsigned index)
{
    struct program program = injection->programs[index];
    struct fault_reply reply = {0};
    long size = util_recv(injection->connections[index].fd, &reply, sizeof(reply), MSG_DONTWAIT);

    hang_up(injection, index);
    reply.problem.text[sizeof(reply.problem.text) - 1] = '\0';
    if (size != sizeof(reply)) /* it has ended */
        return;
    switch (reply.outcome) {
    case FAULT_DONE:
        injection->done++;
        break;
    case FAULT_NO_DEVICE:
        injection->lacking_device = reply.problem;
        break;
    case FAULT_NO_QP:
        injection->lacking_qp++;
        break;
    case FAULT_BUSY:
        poll(NULL, 0, 1);
        ask(injection, program.name);
        break;
    default:
        injection->failed++;
        cli_fail("process %d: %s", program.pid, reply.problem.text);
    }
}

static void hear(struct injection *injection)
{
    for (uint64_t deadline = util_now() + PATIENCE; injection->count;) {
        poll(injection->connections, injection->count, RECHECK_MS);
        bool late = util_now() > deadline;

        for (unsigned i = injection->count; i-- > 0;) {
            pid_t pid = injection->programs[i].pid;

            if (injection->connections[i].revents && !late) {
                take_reply(injection, i);
            } else if (is_stopped(pid)) {
                fail_as_stopped(injection, pid);
                hang_up(injection, i);
            } else if (late) {
                fail(injection, pid,
                     "did not answer in 10 s; is it in a debugger, or out of descriptors?");
                hang_up(injection, i);
            }
        }
    }
}

/* The whole list is read first, since asking adds to it. */
static bool ask_all(struct injection *injection)
{
    struct util_unix_name *names;
    int count = util_unix_listeners(FAULT_SOCKET_PREFIX, &names);

    if (count < 0) {
        cli_fail("cannot read /proc/net/unix: %s", strerror(-count));
        return false;
    }
    for (int i = 0; i < count; i++) {
        ask(injection, names[i]);
        if (injection->count == BATCH)
            hear(injection);
    }
    hear(injection);
    free(names);
    return true;
}

static bool is_on_another_host(pid_t pid)
{
    char path[64];
    struct stat ours, theirs;

    snprintf(path, sizeof(path), "/proc/%d/ns/net", pid);
    return !stat("/proc/self/ns/net", &ours) && !stat(path, &theirs) &&
           ours.st_ino != theirs.st_ino;
}

static int say_why_none(const struct injection *injection)
{
    pid_t pid = injection->pid;
    int error = pid && kill(pid, 0) ? errno : 0;
    char who[32] = "no program has a";

    if (pid)
        snprintf(who, sizeof(who), "process %d has no", pid);
    if (injection->lacking_qp)
        return cli_fail("%s QP 0x%06x%s%s; 'verbena stat' lists the QPs", who,
                        injection->request.qp, injection->request.device[0] ? " on " : "",
                        injection->request.device);
    if (injection->lacking_device.text[0])
        return cli_fail("%s %s", who, injection->lacking_device.text);
    if (!pid)
        return cli_fail("no program of yours on this host has a Verbena device open");
    if (injection->foreign || error == EPERM)
        return cli_fail("process %d belongs to another user; only that user and root may give it "
                        "faults",
                        pid);
    if (error)
        return cli_fail("there is no process %d", pid);
    if (is_on_another_host(pid))
        return cli_fail("process %d is in another network namespace; run inject there, as with "
                        "'verbena on HOST' in a cluster",
                        pid);
    return cli_fail("process %d has no Verbena device open; 'verbena stat' lists those that have",
                    pid);
}

/* The words of SPEC may come as several arguments. */
static bool join_words(char *text, size_t size, char **words)
{
    for (size_t used = 0; *words; words++) {
        used += (size_t)snprintf(text + used, size - used, "%s%s", used ? " " : "", *words);
        if (used >= size)
            return false;
    }
    return true;
}

static int inject_main(int argc, char **argv)
{
    static const struct option options[] = {{"pid", required_argument, 0, 'p'},
                                            {"device", required_argument, 0, 'd'},
                                            {"qp", required_argument, 0, 'q'},
                                            {"help", no_argument, 0, 'h'},
                                            {0}};
    struct injection injection = {.request.version = FAULT_MESSAGE_VERSION};
    struct fault_request *request = &injection.request;
    struct fault_spec spec;
    struct fault_problem problem;
    uint64_t number;

    for (int code; (code = getopt_long(argc, argv, ":h", options, NULL)) != -1;) {
        switch (code) {
        case 'h':
            return cli_help();
        case 'p':
            if (!util_text_number(optarg, INT32_MAX, &number) || !number)
                return cli_usage("--pid: '%s' is not a process id", optarg);
            injection.pid = (pid_t)number;
            break;
        case 'd':
            if (!optarg[0] ||
                !join_words(request->device, sizeof(request->device), (char *[]){optarg, NULL}))
                return cli_usage("--device: '%s' is not the name of a device", optarg);
            break;
        case 'q':
            if (!util_text_number(optarg, MAX_QP_NUMBER, &number) || !number)
                return cli_usage("--qp: '%s' is not a QP number, such as 0x01002a or 65578",
                                 optarg);
            request->qp = (uint32_t)number;
            break;
        default:
            return cli_bad_option(code, argv);
        }
    }
    if (!join_words(request->spec, sizeof(request->spec), argv + optind))
        return cli_usage("SPEC has more than %zu characters", sizeof(request->spec) - 1);
    if (!fault_read_request(request, sizeof(*request), false, &spec, &problem))
        return cli_usage("%s", problem.text);
    if (!ask_all(&injection) || injection.failed)
        return CLI_FAILED;
    return injection.done ? CLI_DONE : say_why_none(&injection);
}

CLI_COMMAND(.name = "inject", .summary = "Give faults to running programs", .rank = 27,
            .main = inject_main,
            .help =
                "Usage: verbena inject [--pid PID] [--device NAME] [--qp N] SPEC\n\n"
                "Give faults to your programs that run with Verbena's device on this host, and\n"
                "return once they have taken effect. Root reaches every user's.\n\n"
                "SPEC is one or more of these, joined by commas:\n"
                "  loss=1%, dup=1%, reorder=1%, corrupt=1%, ecn=1%, delay=2ms, seed=7\n"
                "  drop=5, drop=ack:2        The fifth packet from now; the second ACK.\n"
                "  fail=ibv_reg_mr:3:EFAULT  The third call from now, with that errno.\n"
                "  down, up, down=0s+2s      The port.\n"
                "  qp-error, gid-change, fatal, remove\n"
                "                            Now or, as in fatal=2s, later.\n"
                "  clear                     End all faults that can end.\n\n"
                "Options:\n"
                "  --pid PID      Only this process.\n"
                "  --device NAME  Only this device.\n"
                "  --qp N         Only this QP, in decimal or as 0x01002a.\n\n"
                "Examples:\n"
                "  verbena inject --device verbena0 down\n"
                "  verbena inject --pid 4321 --qp 0x01002a qp-error\n"
                "  verbena inject clear\n");
