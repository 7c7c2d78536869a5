/*
 * Random I/O with many commands in flight. It prints "N commands/s".
 *
 *   iser_load URL MODE BYTES DEPTH SECONDS [SEED]
 *
 * MODE is read, write or verify. verify writes pieces of up to BYTES, each command in a part of the
 * disk of its own, and compares what it then reads back.
 */
#include <endian.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <verbena/iser.h>

#include "common/util/clock.h"
#include "common/util/random.h"

struct stream {
    struct verbena_iser_command *command;
    uint8_t *data;
    uint64_t first, offset, pattern;
    uint32_t length;
    bool writing;
};

static struct verbena_iser_session *session;
static struct verbena_iser_lun_info info;
static int lun;
static char mode;
static uint32_t bytes;
static uint64_t span, seed, end, finished;

static void check(bool good, const char *what)
{
    if (good)
        return;
    fprintf(stderr, "%s: %s\n", what, verbena_iser_error(session));
    exit(1);
}

static void done(struct verbena_iser_command *command, int result, void *context);

static void submit(struct stream *stream, bool writing)
{
    uint64_t lba = htobe64(stream->offset / info.block_size);
    uint32_t blocks = htobe32(stream->length / info.block_size);
    uint8_t cdb[16] = {writing ? 0x8a : 0x88};

    memcpy(cdb + 2, &lba, sizeof(lba));
    memcpy(cdb + 10, &blocks, sizeof(blocks));
    stream->writing = writing;
    check(!verbena_iser_command_set(stream->command, (uint32_t)lun, cdb, sizeof(cdb),
                                    writing ? VERBENA_ISER_TO_TARGET : VERBENA_ISER_FROM_TARGET,
                                    stream->data, stream->length) &&
              !verbena_iser_submit(stream->command, done, stream),
          "submit");
}

static void begin(struct stream *stream)
{
    stream->offset = stream->first + util_seeded(&seed) % (span / bytes) * bytes;
    stream->length = bytes;
    if (mode == 'v') {
        /* Small pieces as often as large ones. */
        uint32_t most = bytes / info.block_size >> util_seeded(&seed) % 8;
        uint64_t pattern = stream->pattern = util_seeded(&seed);

        stream->length = (uint32_t)(1 + util_seeded(&seed) % (most ? most : 1)) * info.block_size;
        for (uint32_t i = 0; i < stream->length / 8; i++)
            ((uint64_t *)stream->data)[i] = util_seeded(&pattern);
    }
    submit(stream, mode != 'r');
}

static void done(struct verbena_iser_command *command, int result, void *context)
{
    struct stream *stream = context;

    check(!result, stream->writing ? "write" : "read");
    check(!verbena_iser_residual(command), "a residual was left");
    finished++;
    if (mode == 'v' && stream->writing) {
        memset(stream->data, 0, stream->length);
        submit(stream, false);
        return;
    }
    for (uint32_t i = 0; mode == 'v' && i < stream->length / 8; i++)
        check(((uint64_t *)stream->data)[i] == util_seeded(&stream->pattern), "the data differs");
    if (util_now() < end)
        begin(stream);
}

int main(int argc, char **argv)
{
    static struct stream streams[128];

    if (argc < 6)
        return 2;
    mode = argv[2][0];
    bytes = (uint32_t)strtoul(argv[3], NULL, 0);
    size_t depth = strtoul(argv[4], NULL, 0);
    seed = argc > 6 ? strtoull(argv[6], NULL, 0) : util_now();
    fprintf(stderr, "seed %llu\n", (unsigned long long)seed);
    session = verbena_iser_session_new();
    uint8_t *memory = aligned_alloc(4096, depth * bytes);
    if (!session || !memory || !depth || depth > 128)
        exit(2);
    check((lun = verbena_iser_login(session, argv[1])) >= 0, "login");
    check(!verbena_iser_lun_info(session, (uint32_t)lun, &info, sizeof(info)), "info");
    memset(memory, 0xa5, depth * bytes);
    check(!verbena_iser_register(session, memory, depth * bytes), "register");
    span = mode == 'v' ? info.size / depth / bytes * bytes : info.size;
    check(span >= bytes, "the disk is too small");

    uint64_t start = util_now();
    end = start + (uint64_t)(strtod(argv[5], NULL) * 1e9);
    for (size_t i = 0; i < depth; i++) {
        streams[i] = (struct stream){verbena_iser_command_new(session), memory + i * bytes,
                                     mode == 'v' ? i * span : 0};
        begin(&streams[i]);
    }
    while (verbena_iser_process(session, -1) > 0)
        ;
    printf("%.0f commands/s\n", (double)finished * 1e9 / (double)(util_now() - start));
    check(!verbena_iser_logout(session), "logout");
    verbena_iser_session_free(session);
    free(memory);
    return 0;
}
