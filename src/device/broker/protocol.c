#include "device/broker/protocol.h"

#include <inttypes.h>

#include "common/host/user.h"
#include "common/util/endpoint.h"
#include "common/util/sys.h"

int broker_send(int fd, struct broker_message *message, struct broker_files files)
{
    size_t count = files.fd[0] < 0 ? 0 : files.fd[1] < 0 ? 1 : 2;

    message->version = BROKER_VERSION;
    return util_send_files(fd, message, sizeof(*message), files.fd, count);
}

int broker_receive(int fd, struct broker_message *message, struct broker_files *files)
{
    memset(message, 0, sizeof(*message));
    long size = util_receive_files(fd, message, sizeof(*message), files->fd, 2, 0);

    if (size <= 0)
        return size ? (int)size : -EPIPE;
    if (size == sizeof(*message) && message->version == BROKER_VERSION)
        return 0;
    broker_close_files(files);
    return -EPROTO;
}

void broker_close_files(struct broker_files *files)
{
    util_close(&files->fd[0]);
    util_close(&files->fd[1]);
}

static struct util_endpoint_text scope_text(const struct in6_addr *scope)
{
    return scope ? util_address_text(scope) : (struct util_endpoint_text){"host"};
}

struct util_unix_name broker_lock_name(uint64_t label, const struct in6_addr *scope)
{
    return util_unix_name("verbena-broker-%" PRIu64 "-%s", label, scope_text(scope).text);
}

struct util_unix_name broker_prefix_name(uint64_t label, const struct in6_addr *scope,
                                         uint8_t prefix)
{
    return util_unix_name("verbena-prefix-%02x-%" PRIu64 "-%s", prefix, label,
                          scope_text(scope).text);
}

struct util_unix_name broker_bound_name(uint64_t label, const struct in6_addr *scope,
                                        uint64_t service_id)
{
    return util_unix_name("verbena-bound-%" PRIx64 "-%" PRIu64 "-%s", service_id, label,
                          scope_text(scope).text);
}

/* Passes on a connection to our own user, or an error. */
static int own_user_only(int fd)
{
    if (fd < 0 || host_peer_is_own_user(fd))
        return fd;
    util_close(&fd);
    return -EACCES;
}

int broker_connect(const struct util_unix_name *name)
{
    return own_user_only(util_unix_connect(SOCK_SEQPACKET, name));
}

int broker_accept(int listener)
{
    return own_user_only(util_accept(listener));
}
