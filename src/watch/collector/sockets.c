/* Where the program's processes bring their journals. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/util/random.h"
#include "common/util/sys.h"
#include "common/util/unix.h"
#include "watch/collector/internal.h"

enum {
    OUT_OF_THE_WAY = 200, /* of the descriptors that scripts and programs choose */
    ABOVE_SHELLS = 10,
};

static int listen_at(const struct util_unix_name *name)
{
    int listener = util_unix_bind(SOCK_SEQPACKET, name);

    if (listener >= 0)
        listen(listener, INT32_MAX);
    return listener;
}

/*
 * The file is unlinked at once, so nothing is left behind however we end. Only those who can open
 * the descriptor reach it, and the secret decides who is heard.
 */
static bool listen_in(struct collector_sockets *sockets, const char *folder)
{
    struct util_unix_name name = {{.sun_family = AF_UNIX}, sizeof(name.address)};
    char *path = name.address.sun_path;
    struct stat status;

    if (!folder || snprintf(path, sizeof(name.address.sun_path), "%s/" JOURNAL_SOCKET_NAME, folder,
                            sockets->address[JOURNAL_NAME]) >= (int)sizeof(name.address.sun_path))
        return false;
    mode_t mask = umask(0);
    int listener = listen_at(&name);

    umask(mask);
    if (listener < 0)
        return false;
    int file = open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC);

    unlink(path);
    sockets->file = fcntl(file, F_DUPFD_CLOEXEC, OUT_OF_THE_WAY);
    if (sockets->file < 0)
        sockets->file = fcntl(file, F_DUPFD_CLOEXEC, ABOVE_SHELLS);
    util_close(&file);
    if (fstat(sockets->file, &status)) {
        util_close(&listener);
        return false;
    }
    sockets->polled[1].fd = listener;
    sockets->address[JOURNAL_DESCRIPTOR] = (uint64_t)sockets->file;
    sockets->address[JOURNAL_INODE] = status.st_ino;
    return true;
}

int collector_listen(struct collector_sockets *sockets, unsigned wishes)
{
    const char *folders[] = {"/dev/shm", "/tmp", getenv("TMPDIR"), getenv("XDG_RUNTIME_DIR")};

    *sockets = (struct collector_sockets){
        .address = {[JOURNAL_NAME] = util_random(),
                    [JOURNAL_SECRET] = util_random(),
                    [JOURNAL_WISHES] = wishes},
        .file = -1,
        .polled = {{-1, POLLIN, 0}, {-1, POLLIN, 0}},
    };
    struct util_unix_name name =
        util_unix_name(JOURNAL_SOCKET_NAME, sockets->address[JOURNAL_NAME]);

    sockets->polled[0].fd = listen_at(&name);
    if (sockets->polled[0].fd < 0)
        return sockets->polled[0].fd;
    /* Without it, a process in another network namespace says that it cannot reach us. */
    for (size_t i = 0; i < UTIL_COUNT(folders) && !listen_in(sockets, folders[i]); i++)
        continue;
    return 0;
}

bool collector_export(const struct collector_sockets *sockets)
{
    char text[JOURNAL_ADDRESS_PARTS * 17 + 1], *end = text;

    for (int i = 0; i < JOURNAL_ADDRESS_PARTS; i++)
        end += sprintf(end, ":%" PRIx64, sockets->address[i]);
    if (sockets->file >= 0)
        fcntl(sockets->file, F_SETFD, 0);
    return !setenv(JOURNAL_VARIABLE, text + 1, 1);
}

/* Returns false if the message has yet to come. Otherwise the connection is closed. */
static bool hear(const struct collector_sockets *sockets, struct collector_journals *journals,
                 int connection)
{
    struct journal_hello hello;
    struct ucred peer = {0};
    int file;
    long size = util_receive_files(connection, &hello, sizeof(hello), &file, 1, 0);

    if (size == -EAGAIN)
        return false;
    getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)});
    close(connection);
    if (size == sizeof(hello) && hello.secret == sockets->address[JOURNAL_SECRET]) {
        hello.command[sizeof(hello.command) - 1] = hello.host[sizeof(hello.host) - 1] = '\0';
        collector_add_journal(journals, &hello, peer.pid, file);
    } else {
        util_close(&file);
    }
    return true;
}

static void drop_caller(struct collector_sockets *sockets, unsigned index)
{
    struct pollfd *caller = &sockets->polled[COLLECTOR_LISTENERS + index];

    memmove(caller, caller + 1, (--sockets->callers - index) * sizeof(*caller));
}

void collector_receive(struct collector_sockets *sockets, struct collector_journals *journals,
                       unsigned room)
{
    struct pollfd *callers = sockets->polled + COLLECTOR_LISTENERS;

    for (unsigned i = 0; i < sockets->callers;)
        if (hear(sockets, journals, callers[i].fd))
            drop_caller(sockets, i);
        else
            i++;
    for (struct pollfd *listener = sockets->polled; listener < callers; listener++) {
        int connection = -EAGAIN;

        /* In rounds, so that callers cannot keep us from the journals. */
        for (unsigned i = 0;
             i < COLLECTOR_MAX_CALLERS && journals->count + sockets->callers < room &&
             (connection = util_accept(listener->fd)) >= 0;
             i++) {
            if (hear(sockets, journals, connection))
                continue;
            if (sockets->callers == UTIL_MIN(COLLECTOR_MAX_CALLERS, room / 2 + 1)) {
                close(callers[0].fd);
                drop_caller(sockets, 0);
            }
            callers[sockets->callers++] = (struct pollfd){connection, POLLIN, 0};
        }
        bool stuck =
            journals->count + sockets->callers >= room || (connection < 0 && connection != -EAGAIN);

        listener->events = stuck ? 0 : POLLIN;
    }
}

void collector_stop_listening(struct collector_sockets *sockets)
{
    for (unsigned i = 0; i < COLLECTOR_LISTENERS + sockets->callers; i++)
        util_close(&sockets->polled[i].fd);
    util_close(&sockets->file);
}
