/* uses: monitor */
/* An exporter's or Prometheus's answer, through the ranking and the pairing, into JSON. */
#include <stdlib.h>
#include <string.h>

#include "monitor/model/json.h"
#include "monitor/model/metrics.h"
#include "monitor/sources/watch.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void take(void *context, struct monitor_sample *sample)
{
    sample->name = "verbena_port_link_info";
    monitor_sample_take(context, monitor_host_get(context, "other:9791"), sample);
}

static struct monitor_snapshot *parse(const uint8_t *data, size_t size, uint64_t time)
{
    struct monitor_snapshot *snapshot = monitor_snapshot_new();
    struct monitor_host *host = monitor_host_get(snapshot, "host:9791");
    char *text = strndup((const char *)data, size);

    host->time = time;
    monitor_metrics_read(snapshot, host, text);
    free(text);
    text = strndup((const char *)data, size);
    monitor_vector_read(text, take, snapshot);
    free(text);
    return snapshot;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct monitor_snapshot *before = parse(data, size / 2, 1);
    struct monitor_snapshot *now = parse(data, size, 1000000000);
    char *text;
    size_t length;
    FILE *out = open_memstream(&text, &length);

    monitor_compute_rates(now, before);
    monitor_cluster_finish(now, &(struct monitor_pattern){0});
    monitor_json_write_cluster(now, out);
    fclose(out);
    free(text);
    monitor_snapshot_free(now);
    monitor_snapshot_free(before);
    return 0;
}
