/* uses: trace */
/* A journal that holds anything, through its reader into every output of `verbena trace`. */
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "watch/trace/trace.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

enum {
    MOST_USED = 4, /* slots and blocks, so that a run is short */
};

static struct collector collector;
static struct collector_process process;

static void on_record(void *context, enum journal_lane lane, const struct journal_record *record)
{
    collector.record(context, &process, lane, record);
}

static void on_qp(void *context, const struct journal_statistics *qp)
{
    collector.qp(context, &process, qp);
}

static void on_block(void *context, const struct journal_block *block)
{
    collector.block(context, &process, block);
}

/* The input is a series of: a part, an offset in it of two bytes, a length, and the bytes. */
static void scatter(struct journal_layout *memory, const uint8_t *data, size_t size)
{
    const struct {
        void *start;
        size_t size;
    } parts[] = {
        {&memory->header, sizeof(memory->header)},
        {memory->closed, MOST_USED * sizeof(memory->closed[0])},
        {memory->lanes[JOURNAL_CALLS], 4096},
        {memory->lanes[JOURNAL_FAILURES], 4096},
        {memory->blocks, MOST_USED * sizeof(memory->blocks[0])},
        {memory->slots, MOST_USED * sizeof(memory->slots[0])},
    };

    for (size_t i = 0; i < UTIL_COUNT(parts); i++)
        memset(parts[i].start, 0, parts[i].size);
    memory->header.magic = JOURNAL_MAGIC;
    memory->header.version = JOURNAL_VERSION;
    for (size_t at = 0; at + 4 <= size; at += 4 + data[at + 3]) {
        size_t part = data[at] % UTIL_COUNT(parts);
        size_t offset = (data[at + 1] | (size_t)data[at + 2] << 8) % parts[part].size;
        size_t length = UTIL_MIN(data[at + 3], size - at - 4);

        memcpy((char *)parts[part].start + offset, data + at + 4,
               UTIL_MIN(length, parts[part].size - offset));
    }
    if (memory->header.slots_used <= JOURNAL_MAX_QPS)
        memory->header.slots_used %= MOST_USED + 1;
    if (memory->header.blocks_used <= JOURNAL_BLOCKS)
        memory->header.blocks_used %= MOST_USED + 1;
}

/* Frees the text. */
static void must_be_json(char *text, size_t size, uint64_t most)
{
    json_t *value = json_loadb(text, size, JSON_DECODE_INT_AS_REAL, NULL);

    if (!value || size > most)
        abort();
    json_decref(value);
    free(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct journal_layout *memory;
    static FILE *nowhere;
    static char program[] = "program", *words[] = {program, NULL};

    memory = memory
                 ?: mmap(NULL, sizeof(*memory), PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    nowhere = nowhere ?: fopen("/dev/null", "w");
    scatter(memory, data, size);
    collector = (struct collector){.words = words, .processes = 1};
    process = (struct collector_process){.number = 1, .pid = 1};
    if (!journal_reader_open(&process.reader, memory))
        return 0;
    struct trace *trace =
        trace_start(&(struct trace_options){nowhere, true, TRACE_LEAST_SIZE}, &collector);
    struct journal_visitor visitor = {on_record, on_qp, on_block, trace};

    collector.began(trace, &process);
    collector.tick(trace, &process);
    journal_read_rest(&process.reader, &visitor);
    collector.ended(trace, &process);
    trace_print_summary(trace);

    char *text;
    size_t length;
    FILE *out = open_memstream(&text, &length);

    trace_write_json(trace, out);
    fclose(out);
    must_be_json(text, length, SIZE_MAX);
    out = open_memstream(&text, &length);
    trace_write_timeline(trace, out);
    fclose(out);
    must_be_json(text, length, TRACE_LEAST_SIZE);
    trace_free(trace);
    return 0;
}
