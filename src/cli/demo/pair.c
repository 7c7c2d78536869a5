/* Starts the two ends, and sees that neither outlives the other or us. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/demo/link.h"
#include "common/util/log.h"

enum {
    PATIENCE = 60, /* seconds */
};

/* Like fork, with a pipe from the child to the parent: each gets its end in *fd. */
static pid_t start_end(int *fd)
{
    int ends[2];

    *fd = -1;
    if (fflush(NULL) || pipe2(ends, O_CLOEXEC))
        return -1;
    pid_t pid = fork();
    *fd = ends[pid == 0];
    close(ends[pid != 0]);
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        alarm(PATIENCE);
    }
    return pid;
}

static bool ended_well(pid_t pid, const char *name, bool stop)
{
    int status = 0;

    if (pid < 0) {
        util_log("demo: cannot start the %s: %s", name, strerror(errno));
        return false;
    }
    if (stop)
        kill(pid, SIGKILL);
    waitpid(pid, &status, 0);
    if (WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM)
        util_log("demo: the %s did not finish within %d s", name, PATIENCE);
    else if (WIFSIGNALED(status) && !stop)
        util_log("demo: the %s was ended by a signal: %s", name, strsignal(WTERMSIG(status)));
    return status == 0;
}

/* Whether the server has ended while the client still runs. A pipe closes with its writer. */
static bool server_ends_first(int server_fd, int client_fd)
{
    struct pollfd ends[] = {{.fd = server_fd}, {.fd = client_fd}};

    while (poll(ends, UTIL_COUNT(ends), -1) < 0 && errno == EINTR)
        ;
    return ends[0].revents && !ends[1].revents;
}

/* An end whose peer has failed would wait for ever, so it is stopped. */
static bool run_client(const struct demo_plan *plan, uint16_t port, pid_t server, int server_fd,
                       struct demo_result *result)
{
    int fd;
    pid_t client = start_end(&fd);
    bool done;

    *result = (struct demo_result){0};
    if (client == 0) {
        demo_measure(plan, port, result);
        _exit(write(fd, result, sizeof(*result)) != sizeof(*result));
    }
    if (client > 0 && server_ends_first(server_fd, fd)) {
        done = ended_well(server, "server", false);
        done = ended_well(client, "client", !done) && done;
    } else {
        done = ended_well(client, "client", false);
        done = ended_well(server, "server", !done) && done;
    }
    done = done && read(fd, result, sizeof(*result)) == sizeof(*result);
    close(fd);
    return done;
}

bool demo_run(const struct demo_plan *plan, struct demo_result *result)
{
    uint16_t port;
    int fd;
    pid_t server = start_end(&fd);
    bool done = false;

    if (server == 0) {
        demo_serve(plan, fd);
        _exit(EXIT_SUCCESS);
    }
    if (server > 0 && read(fd, &port, sizeof(port)) == sizeof(port))
        done = run_client(plan, port, server, fd, result);
    else
        ended_well(server, "server", false);
    close(fd);
    return done;
}
