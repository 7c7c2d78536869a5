/*
 * judge_hosts SECONDS HOST...
 *
 * Does what exporters and `top --json` would, on made-up hosts and without waiting. The folders 0
 * and 1 hold each host's sysfs at two times, SECONDS apart, with `ethtool -S` in ethtool/INTERFACE.
 * Each host's metrics are left there as HOST.txt.
 */
#include <errno.h>
#include <linux/ethtool.h>
#include <linux/magic.h>
#include <net/if.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "monitor/model/json.h"
#include "monitor/model/metrics.h"
#include "monitor/sources/watch.h"

static const char *current_host;

/* These two stand in for the kernel. */
int fstatfs(int fd UTIL_UNUSED, struct statfs *mount)
{
    mount->f_type = SYSFS_MAGIC;
    return 0;
}

int ioctl(int fd UTIL_UNUSED, unsigned long request UTIL_UNUSED, ...)
{
    va_list arguments;

    va_start(arguments, request);
    struct ifreq *interface = va_arg(arguments, struct ifreq *);
    va_end(arguments);
    char *path = monitor_format("%s/ethtool/%s", current_host, interface->ifr_name), line[128];
    FILE *file = fopen(path, "r");
    free(path);
    if (!file) {
        errno = ENODEV;
        return -1;
    }
    struct ethtool_gstrings *names = (void *)interface->ifr_data;
    struct ethtool_stats *values = (void *)interface->ifr_data;
    for (size_t i = 0; fgets(line, sizeof(line), file);) {
        char *colon = strrchr(line, ':');

        if (!colon || colon[1] != ' ')
            continue;
        *colon = '\0';
        const char *name = line + strspn(line, " \t");
        if (names->cmd == ETHTOOL_GSTRINGS) {
            memcpy(names->data + i * ETH_GSTRING_LEN, name, strnlen(name, ETH_GSTRING_LEN));
            names->len = ++i;
        } else {
            values->data[i] = strtoull(colon + 1, NULL, 10);
            values->n_stats = ++i;
        }
    }
    return fclose(file);
}

static void scrape(struct monitor_local *local, struct monitor_snapshot *cluster, uint64_t time)
{
    struct monitor_snapshot *snapshot = monitor_local_read(local, false);
    struct monitor_host *host = monitor_host_get(cluster, current_host);
    char *text, *path = monitor_format("%s.txt", current_host);
    size_t length;
    FILE *out = open_memstream(&text, &length), *file = fopen(path, "w");

    if (!out || !file)
        abort();
    monitor_metrics_write(snapshot, out);
    fclose(out);
    fputs(text, file);
    fclose(file);
    monitor_metrics_read(cluster, host, text);
    host->time = time;
    free(text);
    free(path);
    monitor_snapshot_free(snapshot);
}

int main(int argc, char **argv)
{
    struct monitor_snapshot *readings[] = {monitor_snapshot_new(), monitor_snapshot_new()};
    uint64_t seconds = strtoull(argv[1], NULL, 10);

    if (chdir("0"))
        return 1;
    for (int i = 2; i < argc; i++) {
        struct monitor_local_options options = {.sysfs = argv[i], .host_name = argv[i]};
        struct monitor_local *local = monitor_local_open(&options);

        current_host = argv[i];
        for (int reading = 0; local && reading < 2; reading++) {
            scrape(local, readings[reading], reading * seconds * UTIL_SECOND);
            if (chdir(reading ? "../0" : "../1"))
                abort();
        }
        monitor_local_close(local);
    }
    readings[1]->time = readings[0]->time + (double)seconds;
    monitor_compute_rates(readings[1], readings[0]);
    monitor_cluster_finish(readings[1], &(struct monitor_pattern){0});
    monitor_json_write_cluster(readings[1], stdout);
    monitor_snapshot_free(readings[0]);
    monitor_snapshot_free(readings[1]);
    return 0;
}
