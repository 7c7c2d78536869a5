/* uses: inspect */
/* A file, through unpacking and the readers of pcap and pcapng. What is saved must read back alike.
 */
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "inspect/save/writer.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define FRAMES_MAX 200

static struct inspect_writer writer;

/* Returns a hash of the frames, and adds them to the writer if `save`. */
static uint64_t read_all(int fd, bool save)
{
    struct inspect_problem problem;
    struct inspect_record record;
    uint64_t hash = 0;
    char path[64];

    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);

    struct inspect_source *source = inspect_open_file(path, &problem);

    if (!source)
        return hash;
    while (source->frames < FRAMES_MAX && inspect_source_next(source, &record, &problem) > 0) {
        hash = util_mix(util_mix(hash, record.time % 1000000000), record.length);
        hash = util_mix(hash, (uint64_t)record.link << 8 | record.direction);
        for (uint32_t i = 0; i < record.captured; i++)
            hash = hash * 31 + record.bytes[i];
        if (save)
            inspect_writer_add(&writer, &record);
    }
    source->close(source);
    return hash;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    int in = memfd_create("in", MFD_CLOEXEC), out = memfd_create("out", MFD_CLOEXEC);

    if (in < 0 || out < 0 || write(in, data, size) != (ssize_t)size)
        abort();
    inspect_writer_start(&writer, out, true, VERBENA_LINK_ETHERNET, INSPECT_SNAP_MAX);

    uint64_t hash = read_all(in, true);

    if (inspect_writer_finish(&writer, VERBENA_LINK_ETHERNET) || read_all(out, false) != hash)
        abort();
    inspect_writer_clear(&writer);
    close(in);
    close(out);
    return 0;
}
