/* uses: monitor counters record util */
/*
 * A process's counters, through the reader and the accounts, into JSON, metrics and tables. The
 * input is a list of patches to a record that has a few slots in use: a part, an offset, a length
 * and that many bytes.
 */
#include <stdlib.h>

#include "monitor/model/json.h"
#include "monitor/model/metrics.h"
#include "monitor/sources/program.h"
#include "monitor/sources/watch.h"
#include "monitor/views/views.h"

#define SLOTS 3

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define PART(member, size)                             \
    {                                                  \
        offsetof(struct counters_layout, member), size \
    }

static const struct part {
    size_t offset, size;
} parts[] = {
    PART(header, sizeof(struct counters_header)),
    PART(retired, sizeof(struct counters_set)),
    PART(cgroup, COUNTERS_CGROUP_SIZE),
    PART(qps, SLOTS * sizeof(struct counters_qp)),
    PART(endpoints, SLOTS * sizeof(struct counters_endpoint)),
    PART(peers, SLOTS * sizeof(struct counters_peer)),
};

static void patch(struct counters_layout *memory, const uint8_t *data, size_t size)
{
    for (const uint8_t *end = data + size; end - data > 4;) {
        const struct part *part = &parts[data[0] % UTIL_COUNT(parts)];
        size_t offset = (size_t)(data[1] << 8 | data[2]) % part->size;
        size_t length = UTIL_MIN((size_t)data[3], (size_t)(end - data - 4));

        memcpy((char *)memory + part->offset + offset, data + 4,
               UTIL_MIN(length, part->size - offset));
        data += 4 + length;
    }
}

static struct monitor_snapshot *read_once(struct monitor_program *program,
                                          struct monitor_accounts *accounts, uint64_t time)
{
    static const struct monitor_local_options options = {.by_command = true};
    struct monitor_snapshot *snapshot = monitor_snapshot_new();
    struct monitor_reading reading = {&options, snapshot, monitor_host_get(snapshot, ""), true};
    struct monitor_sweep sweep = {&options, accounts, &reading, {0}};

    reading.host->time = time;
    monitor_accounts_begin(accounts);
    monitor_program_read(program, &sweep, false);
    monitor_accounts_show(accounts, &reading);
    util_table_clear(&sweep.device_qps);
    return snapshot;
}

static void show(struct monitor_snapshot *snapshot)
{
    char *text;
    size_t length;
    FILE *out = open_memstream(&text, &length);

    monitor_metrics_write(snapshot, out);
    monitor_cluster_finish(snapshot, &(struct monitor_pattern){0});
    monitor_json_write_cluster(snapshot, out);
    for (int view = 0; view < MONITOR_VIEWS; view++)
        monitor_view_print(view, snapshot, out);
    fclose(out);
    free(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct counters_layout *memory;
    struct monitor_accounts accounts = {0};
    struct monitor_program program;

    if (!memory)
        memory = util_allocate(sizeof(*memory));
    for (size_t i = 0; i < UTIL_COUNT(parts); i++)
        memset((char *)memory + parts[i].offset, 0, parts[i].size);
    memory->header = (struct counters_header){.record = {COUNTERS_MAGIC, COUNTERS_VERSION, 0},
                                              .device = "mlx5_0",
                                              .origin = size % COUNTERS_ORIGINS,
                                              .qps_used = SLOTS,
                                              .endpoints_used = SLOTS,
                                              .peers_used = SLOTS};
    for (int i = 0; i < SLOTS; i++)
        memory->qps[i].serial = memory->endpoints[i].serial = 1;
    patch(memory, data, size / 2);
    monitor_program_init(&program, &(struct record_view){-1, memory, sizeof(*memory), 0, 0, 0});
    struct monitor_snapshot *before = read_once(&program, &accounts, 1);
    patch(memory, data + size / 2, size - size / 2);
    struct monitor_snapshot *now = read_once(&program, &accounts, 1000000000);

    monitor_compute_rates(now, before);
    show(now);
    monitor_snapshot_free(before);
    monitor_snapshot_free(now);
    monitor_accounts_clear(&accounts);
    return 0;
}
