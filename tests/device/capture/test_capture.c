/* The capture file, as libpcap reads it back. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <fcntl.h>
#include <pcap.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/util/endpoint.h"
#include "device/capture/capture.h"

static char path[] = "/tmp/verbena-capture-XXXXXX";

/* The number of frames that match a filter. The file must be whole. */
static int frames(const char *filter)
{
    char error[PCAP_ERRBUF_SIZE];
    pcap_t *pcap = pcap_open_offline(path, error);
    struct bpf_program program;
    struct pcap_pkthdr *header;
    const u_char *bytes;
    int count = 0, result;

    assert_non_null(pcap);
    assert_int_equal(pcap_compile(pcap, &program, filter, 1, PCAP_NETMASK_UNKNOWN), 0);
    while ((result = pcap_next_ex(pcap, &header, &bytes)) == 1)
        count += pcap_offline_filter(&program, header, bytes) != 0;
    assert_int_equal(result, PCAP_ERROR_BREAK);
    pcap_freecode(&program);
    pcap_close(pcap);
    return count;
}

static struct in6_addr loopback(void)
{
    return util_address_from_ipv4((uint8_t[]){127, 0, 0, 1});
}

static void tap(void (*direction)(const struct verbena_route *, uint16_t, const void *, size_t),
                uint16_t port, int count)
{
    uint32_t data[250] = {port};

    for (int i = 0; i < count; i++) {
        data[1] = (uint32_t)i;
        direction(&(struct verbena_route){loopback(), loopback(), port, 4791}, 0, data,
                  sizeof(data));
        capture_flush();
    }
}

static pid_t start_sender(uint16_t port, int count)
{
    pid_t child = fork();

    if (child == 0) {
        capture_forget();
        if (capture_active || capture_open(path))
            _exit(1);
        tap(capture_sent, port, count);
        _exit(0);
    }
    return child;
}

static int start_afresh(void **state)
{
    return truncate(path, 0) || capture_prepare(path) || capture_open(path);
}

static void processes_share_the_file(void **state)
{
    pid_t first = start_sender(1001, 500), second = start_sender(1002, 500);

    tap(capture_sent, 1003, 500);
    waitpid(first, NULL, 0);
    waitpid(second, NULL, 0);
    assert_int_equal(frames("udp dst port 4791"), 1500);
    assert_int_equal(frames("udp src port 1002"), 500);
}

static void a_receiver_records_only_outsiders(void **state)
{
    tap(capture_sent, 1001, 3);
    waitpid(start_sender(1002, 3), NULL, 0);
    for (uint16_t port = 1001; port <= 1003; port++)
        tap(capture_received, port, 3);
    assert_int_equal(frames("udp src port 1001"), 3);
    assert_int_equal(frames("udp src port 1002"), 3);
    assert_int_equal(frames("udp src port 1003"), 3);
}

static void half_a_record_is_removed(void **state)
{
    waitpid(start_sender(1001, 5), NULL, 0);
    assert_int_equal(truncate(path, 4096), 0); /* in the fourth record */
    tap(capture_sent, 1002, 1);
    assert_int_equal(frames("udp src port 1001"), 3);
    assert_int_equal(frames("udp src port 1002"), 1);
}

static void a_file_in_use_is_not_emptied(void **state)
{
    tap(capture_sent, 1001, 2);

    pid_t command = fork();

    if (command == 0)
        _exit(capture_prepare(path) != NULL);
    waitpid(command, NULL, 0);
    assert_int_equal(frames("udp"), 2);
}

static void other_files_are_refused(void **state)
{
    int fd = open(path, O_WRONLY | O_TRUNC);

    assert_int_equal(write(fd, "notes", 5), 5);
    assert_non_null(strstr(capture_open(path), "something other"));
    assert_false(capture_active);
    assert_int_equal(lseek(fd, 0, SEEK_END), 5);
    assert_non_null(strstr(capture_prepare("/dev/null"), "not a regular file"));
    close(fd);
}

static void a_stream_shows_each_byte_once(void **state)
{
    struct verbena_route client = {loopback(), loopback(), 2000, 7174};
    struct verbena_route server = {loopback(), loopback(), 7174, 2000};
    struct verbena_route with_outsider = {loopback(), loopback(), 7174, 2001};
    struct capture_stream sender = {0};

    capture_stream_open(&sender, &client, true);
    capture_stream_sent(&sender, "hello", 5);
    capture_stream_close(&sender, false);
    for (int i = 0; i < 2; i++) {
        struct capture_stream *stream = &(struct capture_stream){0};

        capture_stream_open(stream, i ? &with_outsider : &server, false);
        capture_stream_received(stream, "hello", 5);
        capture_stream_peer_closed(stream, false);
        capture_stream_close(stream, false);
    }
    /* Three to connect, one with data and two to close. */
    assert_int_equal(frames("tcp port 2000"), 6);
    assert_int_equal(frames("tcp port 2001"), 6);
    assert_int_equal(frames("tcp[20:4] = 0x68656c6c"), 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(processes_share_the_file, start_afresh),
        cmocka_unit_test_setup(a_receiver_records_only_outsiders, start_afresh),
        cmocka_unit_test_setup(half_a_record_is_removed, start_afresh),
        cmocka_unit_test_setup(a_file_in_use_is_not_emptied, start_afresh),
        cmocka_unit_test_setup(other_files_are_refused, start_afresh),
        cmocka_unit_test_setup(a_stream_shows_each_byte_once, start_afresh),
    };

    close(mkstemp(path));

    int failures = cmocka_run_group_tests(tests, NULL, NULL);

    unlink(path);
    return failures;
}
