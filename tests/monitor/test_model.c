#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <linux/ethtool.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>

#include "common/util/clock.h"
#include "monitor/model/metrics.h"
#include "monitor/model/when.h"
#include "monitor/sources/sources.h"

/* Part of what `ethtool -S` prints for ConnectX, and a line each for Broadcom and Intel. */
static const struct {
    const char *name;
    uint64_t value;
} statistics[] = {
    {"rx_packets", 1},
    {"rx_prio3_pause", 70},
    {"rx_prio3_pause_duration", 2500000},
    {"rx_prio3_pause_transition", 9},
    {"tx_global_pause_duration", 1},
    {"tx_vport_rdma_unicast_bytes", 9000},
    {"tx_vport_rdma_multicast_bytes", 11},
    {"pfc_pri5_tx_duration_us", 750000},
    {"tx_priority_2_xoff.nic", 4},
};

/* Stands in for the kernel. */
int ioctl(int fd UTIL_UNUSED, unsigned long request UTIL_UNUSED, ...)
{
    va_list arguments;

    va_start(arguments, request);
    void *command = va_arg(arguments, struct ifreq *)->ifr_data;
    va_end(arguments);
    struct ethtool_gstrings *names = command;
    struct ethtool_stats *values = command;

    assert_true(names->cmd == ETHTOOL_GSTRINGS || names->cmd == ETHTOOL_GSTATS);
    for (size_t i = 0; i < UTIL_COUNT(statistics); i++) {
        if (names->cmd == ETHTOOL_GSTRINGS) {
            monitor_copy((char *)names->data + i * ETH_GSTRING_LEN, ETH_GSTRING_LEN,
                         statistics[i].name);
            names->len = i + 1;
        } else {
            values->data[i] = statistics[i].value;
            values->n_stats = i + 1;
        }
    }
    return 0;
}

static struct monitor_port *one_port(struct monitor_snapshot *snapshot)
{
    return monitor_port_get(snapshot, monitor_host_get(snapshot, ""), "mlx5_0", 1);
}

static void ethtool_gives_pause_in_seconds_by_priority(void **state UTIL_UNUSED)
{
    static const char *const expected[] = {
        "port_pause_received_seconds_total{device=\"mlx5_0\",port=\"1\",priority=\"3\"} 2.5\n",
        "port_pause_received_frames_total{device=\"mlx5_0\",port=\"1\",priority=\"3\"} 70\n",
        "port_pause_sent_seconds_total{device=\"mlx5_0\",port=\"1\",priority=\"5\"} 0.75\n",
        "port_pause_sent_seconds_total{device=\"mlx5_0\",port=\"1\",priority=\"link\"} 1e-06\n",
        "port_pause_sent_frames_total{device=\"mlx5_0\",port=\"1\",priority=\"2\"} 4\n",
        "port_transmit_bytes_total{device=\"mlx5_0\",port=\"1\"} 9011\n",
    };
    struct monitor_snapshot *snapshot = monitor_snapshot_new();
    char *text;
    size_t length;
    FILE *out = open_memstream(&text, &length);

    MONITOR_SET(one_port(snapshot)->interface, "eth0");
    monitor_ethtool_read(one_port(snapshot));
    monitor_driver_counters_map(one_port(snapshot));
    monitor_metrics_write(snapshot, out);
    fclose(out);
    for (size_t i = 0; i < UTIL_COUNT(expected); i++)
        assert_non_null(strstr(text, expected[i]));
    assert_null(strstr(text, "priority=\"0\""));
    free(text);
    monitor_snapshot_free(snapshot);
}

/* The rate of a counter that was read twice, two seconds apart. */
static double rate_between(uint64_t first, uint64_t second, bool stuck)
{
    struct monitor_snapshot *before = monitor_snapshot_new(), *now = monitor_snapshot_new();
    struct monitor_port *port = one_port(now);

    one_port(before)->row.total[MONITOR_tx_bytes] = first;
    port->row.total[MONITOR_tx_bytes] = second;
    port->row.host->time = one_port(before)->row.host->time + 2 * UTIL_SECOND;
    port->stuck = (uint64_t)stuck << MONITOR_tx_bytes;
    monitor_compute_rates(now, before);
    double rate = port->row.rate[MONITOR_tx_bytes];
    monitor_snapshot_free(before);
    monitor_snapshot_free(now);
    return rate;
}

static void only_a_counter_that_rose_has_a_rate(void **state UTIL_UNUSED)
{
    assert_true(rate_between(1000, 3000, false) == 1000);
    assert_true(rate_between(UINT64_MAX - 11, UINT64_MAX - 1, false) == 5);
    assert_true(isnan(rate_between(UINT32_MAX - 5, 10, false)));
    assert_true(isnan(rate_between(UINT64_C(1) << 50, UINT64_C(1) << 49, false)));
    assert_true(isnan(rate_between(MONITOR_UNKNOWN, UINT64_C(1) << 50, false)));
    assert_true(isnan(rate_between(5, MONITOR_UNKNOWN, false)));
    assert_true(isnan(rate_between(UINT32_MAX, UINT32_MAX, true)));
}

static void check_series(void *context, struct monitor_sample *sample)
{
    assert_string_equal(sample->labels[MONITOR_LABEL_DEVICE], "a\"<\\");
    assert_string_equal(sample->labels[MONITOR_LABEL_PORT], "1");
    *(double *)context += sample->value;
}

static void a_query_answer_is_read_in_any_order_and_spacing(void **state UTIL_UNUSED)
{
    char answer[] =
        "{ \"warnings\": [\"data\"], \"n\": 12, \"data\": {\"result\": [\n"
        "{\"metric\":{\"device\":\"a\\\"\\u003c\\\\\",\"port\":\"1\"},\"value\":[1.5,\"2e3\"]},"
        "{ \"value\" : [ 1 , \"4\" ] , \"x\": null,"
        "  \"metric\": {\"port\": \"1\", \"device\": \"a\\\"<\\\\\"} } ] } }";
    char cut[] = "{\"data\":{\"result\":[{\"metric\":{\"device\":\"a";
    double sum = 0;

    assert_true(monitor_vector_read(answer, check_series, &sum));
    assert_false(monitor_vector_read(cut, check_series, &sum));
    assert_true(sum == 2004);
}

static void times_are_read_as_people_type_them(void **state UTIL_UNUSED)
{
    const double now = 1772370300; /* date -u -d 2026-03-01T13:05:00Z +%s */
    static const struct {
        const char *text;
        double ago;
    } cases[] = {
        {"now", 0},
        {"1772370000.5", 299.5},
        {"1772370000000", 300},
        {"15m", 900},
        {"-1h30m", 5400},
        {"now-2d", 172800},
        {" 10 minutes ago", 600},
        {"2026-03-01T13:00:00Z", 300},
        {"2026-03-01t13:04:59.5z", 0.5},
        {"2026-03-01 08:00-05:00", 300},
        {"2026-03-01 13:00:00 UTC", 300},
        {"2026-03-01 14:00 ", 300},
        {"2026-03-01", 50700},
        {"14:04:30", 30},
        {"14:06", 86340},
    };
    static const char *const refused[] = {"",      "15",         "yesterday", "01/03/2026",
                                          "25:00", "2026-02-30", "5 parsecs", "14:05 CET"};
    double time;

    setenv("TZ", "CET-1", 1);
    tzset();
    for (size_t i = 0; i < UTIL_COUNT(cases); i++)
        if (!monitor_parse_time(cases[i].text, now, &time) || time != now - cases[i].ago)
            fail_msg("'%s' gave %.1f seconds ago", cases[i].text, now - time);
    for (size_t i = 0; i < UTIL_COUNT(refused); i++)
        if (monitor_parse_time(refused[i], now, &time))
            fail_msg("'%s' was taken", refused[i]);
}

static void jobs_and_pods_are_found_in_cgroups(void **state UTIL_UNUSED)
{
#define UID "2c4b2241-5c01-11e9-8e4e-42010a800002"
#define ESCAPED "2c4b2241_5c01_11e9_8e4e_42010a800002"
#define STATIC "0123456789abcdef0123456789abcdef"
#define CONTAINER STATIC STATIC
    static const struct {
        const char *text, *job, *pod;
    } cases[] = {
        {"9:name=systemd:/system.slice/slurmd.service\n4:memory:/slurm/uid_1000/job_77/"
         "step_0\n0::/",
         "77", ""},
        {"3:cpuset:/slurm_node1/uid_1000/job_77", "77", ""},
        {"0::/system.slice/slurmstepd.scope/job_42/step_batch/user/task_0\n", "42", ""},
        {"0::/system.slice/gpu-01_slurmstepd.scope/job_6/step_extern/user/task_special", "6", ""},
        {"0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_1+2/user/task_3", "sEKNKTV3WPV500",
         ""},
        {"0::/../../job_9/step_0/user/task_0", "9", ""},
        {"5:cpu,cpuacct:/kubepods/burstable/pod" UID "/" CONTAINER, "", UID},
        {"0::/kubepods/pod" STATIC "/crio-" CONTAINER, "", STATIC},
        {"0::/kubepods.slice/kubepods-pod" ESCAPED ".slice/crio-" CONTAINER ".scope/container", "",
         UID},
        {"0::/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-besteffort.slice/"
         "kubelet-kubepods-besteffort-pod" ESCAPED ".slice/cri-containerd-" CONTAINER ".scope",
         "", UID},
        {"2:cpu:/system.slice/containerd.service/kubepods-burstable-pod" ESCAPED
         ".slice:cri-containerd:" CONTAINER,
         "", UID},
        {"0::/../../pod" UID "/" CONTAINER, "", UID},
        {"0::/kubepods/pod" UID "/" CONTAINER "/slurmstepd.scope/job_5/step_0/user", "5", UID},
        {"0::/system.slice/slurmstepd.scope/system", "", ""},
        {"0::/user.slice/job_456", "", ""},
        {"0::/machine.slice/libpod-" CONTAINER ".scope", "", ""},
        {"0::/kubepods.slice/kubepods-burstable.slice", "", ""},
        {"", "", ""},
    };

    for (size_t i = 0; i < UTIL_COUNT(cases); i++) {
        char *text = monitor_format("%s", cases[i].text);
        struct monitor_workload found = monitor_workload_parse(text);

        free(text);
        if (strcmp(found.job, cases[i].job) != 0 || strcmp(found.pod, cases[i].pod) != 0)
            fail_msg("'%s' gave the job '%s' and the pod '%s'", cases[i].text, found.job,
                     found.pod);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ethtool_gives_pause_in_seconds_by_priority),
        cmocka_unit_test(only_a_counter_that_rose_has_a_rate),
        cmocka_unit_test(a_query_answer_is_read_in_any_order_and_spacing),
        cmocka_unit_test(jobs_and_pods_are_found_in_cgroups),
        cmocka_unit_test(times_are_read_as_people_type_them),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
