/* uses: monitor */
/* Datagrams into the collector, and what it holds out through the metrics and back in. */
#include <stdlib.h>
#include <string.h>

#include "monitor/model/metrics.h"
#include "monitor/sources/sflow.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct monitor_sflow *collector = monitor_sflow_new();
    struct monitor_snapshot *written = monitor_snapshot_new(), *read = monitor_snapshot_new();
    char *text;
    size_t length;
    FILE *out = open_memstream(&text, &length);

    /* The second time, it meets its own ports and flows. */
    monitor_sflow_take(collector, data, size, &in6addr_loopback, 1);
    monitor_sflow_take(collector, data, size, &in6addr_loopback, 2);
    struct monitor_sflow_statistics counts =
        monitor_sflow_read(collector, written, monitor_host_get(written, ""));
    if (counts.malformed && written->ports.count + written->flows.count)
        abort();
    monitor_metrics_write(written, out);
    fclose(out);
    monitor_metrics_read(read, monitor_host_get(read, "host"), text);
    if (read->ports.count != written->ports.count || read->flows.count != written->flows.count)
        abort();
    free(text);
    monitor_snapshot_free(read);
    monitor_snapshot_free(written);
    monitor_sflow_free(collector);
    return 0;
}
