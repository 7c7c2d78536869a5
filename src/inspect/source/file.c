/* Capture files. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pcap/pcap.h>
#include <sys/stat.h>
#include <unistd.h>

#include "inspect/source/format.h"

#define SAMPLE_SIZE 256 /* of a file in another format */
/* Enough to reach the checksum of bzip2's first block, which tells damage from another format. */
#define UNPACKED_SAMPLE_SIZE (4 << 20)

struct file {
    struct inspect_source source;
    const struct inspect_format *format;
    struct inspect_reader reader;
    struct inspect_input_fault fault;
};

static bool refuse_link(const struct file *file, struct inspect_problem *problem)
{
    const char *name = pcap_datalink_val_to_description(file->source.link);

    return inspect_fail(problem,
                        "%s has link type %d (%s), which is not supported: use Ethernet, Linux "
                        "cooked, raw IP, ERF or InfiniBand",
                        file->source.name, file->source.link, name ? name : "unknown");
}

static const char *damage_of(const struct file *file)
{
    return *file->fault.damage ? file->fault.damage : file->reader.damage;
}

static enum inspect_read finish(struct file *file, struct inspect_problem *problem)
{
    struct inspect_source *source = &file->source;

    if (inspect_interrupted)
        return INSPECT_READ_END;
    if (file->fault.error) {
        inspect_fail(problem, "cannot read %s: %s", source->name, strerror(file->fault.error));
    } else if (damage_of(file)) {
        inspect_fail(problem, "%s is damaged after frame %" PRIu64 ": %s", source->name,
                     source->frames, damage_of(file));
    } else if (file->fault.second) {
        inspect_fail(problem, "%s holds several captures, and only the first was read: unpack it",
                     source->name);
    } else if (!file->reader.known_link) {
        refuse_link(file, problem);
    } else {
        source->cut = file->fault.cut || inspect_input_left(file->reader.input);
        return INSPECT_READ_END;
    }
    return INSPECT_READ_FAILED;
}

static enum inspect_read read_record(struct inspect_source *source, struct inspect_record *record,
                                     struct inspect_problem *problem)
{
    struct file *file = (struct file *)source;

    if (!file->format->read(&file->reader, record))
        return finish(file, problem);
    record->length = UTIL_MAX(record->length, record->captured);
    source->interfaces = file->reader.interface_count;
    return INSPECT_READ_RECORD;
}

static double progress(struct inspect_source *source)
{
    off_t at = lseek(source->fd, 0, SEEK_CUR);
    struct stat status;

    if (at <= 0 || fstat(source->fd, &status) || at > status.st_size)
        return -1;
    return (double)at / (double)status.st_size;
}

static void close_file(struct inspect_source *source)
{
    struct inspect_reader *reader = &((struct file *)source)->reader;

    inspect_input_close(reader->input);
    for (uint32_t i = 0; i < reader->interface_count; i++)
        free(reader->interfaces[i].name);
    free(reader->interfaces);
    if (source->fd > STDIN_FILENO)
        close(source->fd);
    free(source);
}

static bool explain_refusal(const struct file *file, struct inspect_problem *problem)
{
    struct inspect_input *input = file->reader.input;
    const char *name = file->source.name;
    bool unpacked = input->below && input->below->below; /* the top layer has undone nothing */

    if (!file->format)
        inspect_input_fill(input, unpacked ? UNPACKED_SAMPLE_SIZE : SAMPLE_SIZE);

    size_t count = UTIL_MIN(inspect_input_left(input), SAMPLE_SIZE);

    if (file->fault.error)
        return inspect_fail(problem, "cannot read %s: %s", name, strerror(file->fault.error));
    if (inspect_interrupted)
        return inspect_fail(problem, "interrupted before %s gave a capture's header", name);
    if (damage_of(file))
        return inspect_fail(problem, "cannot read %s: %s", name, damage_of(file));
    if (file->fault.cut)
        return inspect_fail(problem, "%s is damaged: its compressed data is cut short", name);
    if (file->format)
        return inspect_fail(problem, "%s is not a pcap or pcapng capture: it ends in its header",
                            name);
    if (!count)
        return inspect_fail(problem, "%s is empty", name);
    return inspect_refuse_format(name, inspect_input_peek(input, count), count, problem);
}

static bool start(struct file *file, const char *path, struct inspect_problem *problem)
{
    struct inspect_source *source = &file->source;
    struct inspect_reader *reader = &file->reader;

    source->fd = strcmp(path, "-") ? open(path, O_RDONLY | O_CLOEXEC) : STDIN_FILENO;
    if (source->fd < 0)
        return inspect_fail(problem, "cannot open %s: %s", path, strerror(errno));
    if (isatty(source->fd))
        return inspect_fail(problem, "%s is a terminal, not a capture", source->name);
    reader->input =
        inspect_input_unpack(inspect_input_open(source->fd, &source->idle, &file->fault));

    const uint8_t *magic = inspect_input_peek(reader->input, 4);

    if (!magic || !(file->format = inspect_format_of(magic)) || !file->format->start(reader))
        return explain_refusal(file, problem);
    source->link = reader->link;
    source->interfaces = reader->interface_count;
    /* A pcapng file's later interfaces may be of use. */
    return reader->known_link || reader->interface_count || refuse_link(file, problem);
}

struct inspect_source *inspect_open_file(const char *path, struct inspect_problem *problem)
{
    struct file *file = util_allocate(sizeof(*file));

    file->source = (struct inspect_source){
        .read = read_record,
        .close = close_file,
        .progress = progress,
        .hint = "An RDMA adapter bypasses the kernel, so a capture of its network interface "
                "misses RDMA: capture with `verbena dump -i mlx5_0` (the RDMA device's name), at a "
                "switch's mirror port, or with `verbena run --capture FILE`.",
    };
    snprintf(file->source.name, sizeof(file->source.name), "%s",
             strcmp(path, "-") ? path : "standard input");
    if (start(file, path, problem))
        return &file->source;
    close_file(&file->source);
    return NULL;
}
