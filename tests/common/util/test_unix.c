#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <errno.h>
#include <pthread.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/unix.h"

enum {
    ROUNDS = 200000,
};

static long receive(int fd)
{
    int file;

    return util_receive_files(fd, &(char){0}, 1, &file, 1, 0);
}

/* Sends one byte on each descriptor that comes through the pipe, and closes it. */
static void *send_and_close(void *pipe_end)
{
    for (int fd; read(*(int *)pipe_end, &fd, sizeof(fd)) == sizeof(fd);) {
        util_send_files(fd, "x", 1, NULL, 0);
        close(fd);
    }
    return NULL;
}

static void a_message_is_read_though_its_sender_closes_meanwhile(void **unused)
{
    uint64_t deadline = util_now() + 3 * UTIL_SECOND;
    pthread_t sender;
    int work[2];

    assert_int_equal(pipe(work), 0);
    assert_int_equal(pthread_create(&sender, NULL, send_and_close, &work[0]), 0);
    for (int round = 0; round < ROUNDS && util_now() < deadline; round++) {
        int ends[2];
        long size;

        assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
        assert_int_equal(write(work[1], &ends[1], sizeof(int)), sizeof(int));
        while ((size = receive(ends[0])) == -EAGAIN)
            continue;
        assert_int_equal(size, 1);
        close(ends[0]);
    }
    close(work[1]);
    pthread_join(sender, NULL);
    close(work[0]);
}

static void a_message_is_read_though_its_sender_left_ours_unread(void **unused)
{
    int ends[2];

    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
    assert_int_equal(util_send_files(ends[0], "x", 1, NULL, 0), 0);
    assert_int_equal(util_send_files(ends[1], "x", 1, NULL, 0), 0);
    close(ends[1]);
    assert_int_equal(receive(ends[0]), 1);
    assert_int_equal(receive(ends[0]), 0);
    close(ends[0]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_message_is_read_though_its_sender_closes_meanwhile),
        cmocka_unit_test(a_message_is_read_though_its_sender_left_ours_unread),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
