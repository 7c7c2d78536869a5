/* Finds the collector, and hands it the journal. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#include "common/host/user.h"
#include "common/util/log.h"
#include "common/util/proc.h"
#include "common/util/sys.h"
#include "common/util/unix.h"
#include "watch/journal/internal.h"

enum {
    MAX_ANCESTORS = 64,
};

static bool parse_address(const char *text, uint64_t address[JOURNAL_ADDRESS_PARTS])
{
    for (int i = 0; i < JOURNAL_ADDRESS_PARTS; i++) {
        char *end;

        address[i] = strtoull(text, &end, 16);
        if (end == text || (*end != ':' && i + 1 < JOURNAL_ADDRESS_PARTS))
            return false;
        text = end + 1;
    }
    return true;
}

/*
 * An abstract name holds within one network namespace. The socket's file has no name, but the
 * program inherited a descriptor of it, which some ancestor still has if a launcher has closed
 * ours.
 */
static int connect_by_descriptor(const uint64_t *address)
{
    char process[16] = "self";
    pid_t pid = 0;

    for (int i = 0; i < MAX_ANCESTORS; i++) {
        struct util_unix_name name = {{.sun_family = AF_UNIX}, sizeof(name.address)};
        struct stat file;

        snprintf(name.address.sun_path, sizeof(name.address.sun_path), "/proc/%s/fd/%" PRIu64,
                 process, address[JOURNAL_DESCRIPTOR]);
        if (!stat(name.address.sun_path, &file) && S_ISSOCK(file.st_mode) && !file.st_nlink &&
            file.st_ino == address[JOURNAL_INODE])
            return util_unix_connect(SOCK_SEQPACKET, &name);
        if (!util_process_state(pid, &pid) || !pid)
            break;
        snprintf(process, sizeof(process), "%d", pid);
    }
    return -ECONNREFUSED;
}

/*
 * A user namespace may show the collector's user as the overflow uid, which proves nothing. But
 * nobody else can hold the inherited socket, and the collector's user has made that namespace.
 */
static bool is_unmapped(int connection)
{
    struct ucred peer = {0};

    return !getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)}) &&
           !host_uid_is_mapped(peer.uid);
}

/* `trusted` is whether the collector may read our record. */
static int connect_to_collector(const uint64_t *address, bool *trusted)
{
    struct util_unix_name name = util_unix_name(JOURNAL_SOCKET_NAME, address[JOURNAL_NAME]);
    int named = util_unix_connect(SOCK_SEQPACKET, &name);

    *trusted = named >= 0 && host_peer_is_trusted(named);
    int inherited = *trusted ? -1 : connect_by_descriptor(address);

    if (inherited < 0)
        return named;
    util_close(&named);
    *trusted = host_peer_is_trusted(inherited) || is_unmapped(inherited);
    return inherited;
}

static void introduce(struct journal_hello *hello)
{
    struct utsname host;

    util_read_file(hello->command, sizeof(hello->command), "/proc/self/comm");
    uname(&host);
    snprintf(hello->host, sizeof(hello->host), "%s", host.nodename);
}

/* If there can be no journal, the collector is told why. */
static int hand_over(struct journal *journal, const uint64_t *address, struct journal_hello *hello)
{
    bool trusted;
    int connection = connect_to_collector(address, &trusted);

    if (connection < 0)
        return connection;
    int file = trusted ? journal_create(journal, (unsigned)address[JOURNAL_WISHES]) : -EPERM;

    hello->secret = address[JOURNAL_SECRET];
    hello->error = file < 0 ? -file : 0;
    int error = util_send_files(connection, hello, sizeof(*hello), &file, file >= 0);

    util_close(&file);
    util_close(&connection);
    return error;
}

bool journal_open(struct journal *journal)
{
    UTIL_KEEP_ERRNO;
    UTIL_HOLD_CANCELLATION;
    const char *text = getenv(JOURNAL_VARIABLE);
    uint64_t address[JOURNAL_ADDRESS_PARTS];

    if (journal->tried || !text || !*text)
        return journal->memory;
    struct journal_hello hello = {.version = JOURNAL_VERSION, .pid = (uint32_t)getpid()};

    introduce(&hello);
    int error = parse_address(text, address) ? hand_over(journal, address, &hello) : -EINVAL;

    if (error) {
        util_log("%s (pid %u) will be missing from the report, as it cannot reach the command that "
                 "started it: %s",
                 hello.command, hello.pid,
                 error == -ECONNREFUSED ? "that has ended, or is on another host"
                 : error == -EINVAL     ? JOURNAL_VARIABLE " has been changed"
                                        : strerror(-error));
        journal_forget(journal);
    }
    journal->tried = true;
    return journal->memory;
}

void journal_decline(const char *command)
{
    struct journal_hello hello = {
        .version = JOURNAL_VERSION, .error = EBUSY, .pid = (uint32_t)getpid()};
    uint64_t address[JOURNAL_ADDRESS_PARTS];
    bool trusted;

    if (!parse_address(getenv(JOURNAL_VARIABLE) ?: "", address))
        return;
    int connection = connect_to_collector(address, &trusted);

    hello.secret = address[JOURNAL_SECRET];
    snprintf(hello.command, sizeof(hello.command), "%s", command);
    if (connection >= 0)
        util_send_files(connection, &hello, sizeof(hello), NULL, 0);
    util_close(&connection);
}
