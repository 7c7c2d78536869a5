/* The TCP connection between two test processes. */
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "rig.h"

static void set_option(int descriptor, int level, int name)
{
    OK(setsockopt(descriptor, level, name, &(int){1}, sizeof(int)));
}

static int open_socket(const char *address, const char *port, bool listening)
{
    struct addrinfo *info,
        hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};

    OK(getaddrinfo(address, port, &hints, &info));

    int descriptor = socket(info->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);

    CHECK(descriptor >= 0);
    set_option(descriptor, SOL_SOCKET, SO_REUSEADDR);
    set_option(descriptor, IPPROTO_TCP, TCP_NODELAY);
    if (listening ? bind(descriptor, info->ai_addr, info->ai_addrlen) || listen(descriptor, 128)
                  : connect(descriptor, info->ai_addr, info->ai_addrlen))
        rig_fail("%s port %s: %m", address, port);
    freeaddrinfo(info);
    return descriptor;
}

int rig_listen(const char *address, const char *port)
{
    int listener = open_socket(address, port, true);

    printf("listening\n");
    return listener;
}

int rig_accept(int listener)
{
    CHECK(rig_readable(listener, 2 * RIG_PATIENCE));

    int control = accept(listener, NULL, NULL);

    CHECK(control >= 0);
    return control;
}

int rig_dial(const char *address, const char *port)
{
    return open_socket(address, port, false);
}

void rig_trade(int control, void *data, size_t size)
{
    if (send(control, data, size, MSG_NOSIGNAL) != (ssize_t)size ||
        !rig_readable(control, 2 * RIG_PATIENCE) ||
        recv(control, data, size, MSG_WAITALL) != (ssize_t)size)
        rig_fail("the peer has gone, or does not answer");
}

void rig_meet(int control)
{
    rig_trade(control, &(char){0}, 1);
}

void rig_connect_over(int control, struct end *end)
{
    struct card card = rig_card(end);

    rig_trade(control, &card, sizeof(card));
    rig_connect(end, card);
    rig_meet(control);
}
