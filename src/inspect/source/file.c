/* Capture files, through libpcap. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pcap/pcap.h>
#include <unistd.h>
#include <verbena/wire.h>

#include "common/util/clock.h"
#include "inspect/source/input.h"

struct file {
    struct inspect_source source;
    pcap_t *pcap;
    bool known_link; /* some frame had a link type that can be read */
    struct inspect_input input;
};

/* Files and libpcap number the link types alike, but for this one. */
static int libpcap_link(int link)
{
    return link == VERBENA_LINK_RAW ? DLT_RAW : link;
}

static bool refuse_link(const struct file *file, struct inspect_problem *problem)
{
    const char *name = pcap_datalink_val_to_description(file->source.link);

    return inspect_fail(problem,
                        "%s has link type %d (%s), which is not supported: use Ethernet, Linux "
                        "cooked, raw IP, ERF or InfiniBand",
                        file->source.name, file->source.link, name ? name : "unknown");
}

static enum inspect_read finish(struct file *file, int result, struct inspect_problem *problem)
{
    struct inspect_source *source = &file->source;

    if (inspect_interrupted)
        return INSPECT_READ_END;
    if (file->input.error) {
        inspect_fail(problem, "cannot read %s: %s", source->name, strerror(file->input.error));
    } else if (file->input.gzip_broken) {
        inspect_fail(problem, "%s is damaged after frame %" PRIu64 ": its gzip data is corrupt",
                     source->name, source->frames);
    } else if (result == PCAP_ERROR && !feof(pcap_file(file->pcap))) {
        inspect_fail(problem, "%s is damaged after frame %" PRIu64 ": %s", source->name,
                     source->frames, pcap_geterr(file->pcap));
    } else if (!file->known_link) {
        refuse_link(file, problem);
    } else {
        source->cut = result == PCAP_ERROR || file->input.gzip_cut;
        return INSPECT_READ_END;
    }
    return INSPECT_READ_FAILED;
}

static enum inspect_read read_record(struct inspect_source *source, struct inspect_record *record,
                                     struct inspect_problem *problem)
{
    struct file *file = (struct file *)source;
    struct pcap_pkthdr *header;
    int result = pcap_next_ex(file->pcap, &header, &record->bytes);

    if (result != 1)
        return finish(file, result, problem);
    /* A pcap file's seconds are unsigned, but libpcap widens them with a sign. */
    record->time = (uint32_t)header->ts.tv_sec * UTIL_SECOND + (uint32_t)header->ts.tv_usec;
    record->captured = header->caplen;
    record->length = UTIL_MAX(header->len, header->caplen);
    if (file->input.pcapng) {
        const struct inspect_pcapng *pcapng = file->input.pcapng;

        record->interface = pcapng->queued_interfaces[pcapng->taken % INSPECT_PCAPNG_QUEUE];
        record->link = libpcap_link(inspect_pcapng_link(file->input.pcapng));
        file->known_link |= verbena_link_known(record->link);
    }
    return INSPECT_READ_RECORD;
}

static double progress(struct inspect_source *source)
{
    const struct inspect_input *input = &((struct file *)source)->input;

    return input->consumed <= input->size ? (double)input->consumed / (double)input->size : -1;
}

static void close_file(struct inspect_source *source)
{
    struct file *file = (struct file *)source;

    if (file->pcap)
        pcap_close(file->pcap);
    if (file->input.fd > STDIN_FILENO)
        close(file->input.fd);
    free(file);
}

static bool explain_refusal(const struct file *file, const char *reason,
                            struct inspect_problem *problem)
{
    static const struct {
        const char *magic;
        const char *tool;
    } packers[] = {{"\x28\xb5\x2f\xfd", "zstd"},
                   {"\xfd"
                    "7zX",
                    "xz"},
                   {"BZh", "bzip2"},
                   {"\x04\x22\x4d\x18", "lz4"}};
    const struct inspect_input *input = &file->input;
    const char *name = file->source.name;

    if (input->error)
        return inspect_fail(problem, "cannot read %s: %s", name, strerror(input->error));
    if (inspect_interrupted)
        return inspect_fail(problem, "interrupted before %s gave a capture's header", name);
    if (input->gzip_broken || input->gzip_cut)
        return inspect_fail(problem, "%s is damaged: its gzip data is corrupt or cut short", name);
    if (!input->produced)
        return inspect_fail(problem, "%s is empty", name);
    for (size_t i = 0; i < UTIL_COUNT(packers); i++)
        if (!memcmp(input->magic, packers[i].magic, strlen(packers[i].magic)))
            return inspect_fail(problem, "%s is compressed with %s: pipe `%s -dc` into '-'", name,
                                packers[i].tool, packers[i].tool);
    return inspect_fail(problem, "%s is not a pcap or pcapng capture (%s)", name, reason);
}

static bool start(struct file *file, const char *path, struct inspect_problem *problem)
{
    struct inspect_input *input = &file->input;
    char reason[PCAP_ERRBUF_SIZE];

    input->idle = &file->source.idle;
    input->fd = strcmp(path, "-") ? open(path, O_RDONLY | O_CLOEXEC) : STDIN_FILENO;
    if (input->fd < 0)
        return inspect_fail(problem, "cannot open %s: %s", path, strerror(errno));
    if (isatty(input->fd))
        return inspect_fail(problem, "%s is a terminal, not a capture", file->source.name);

    FILE *stream = inspect_input_open(input);

    if (!stream)
        return inspect_fail(problem, "cannot read %s: %s", file->source.name, strerror(errno));
    file->pcap =
        pcap_fopen_offline_with_tstamp_precision(stream, PCAP_TSTAMP_PRECISION_NANO, reason);
    if (!file->pcap) {
        fclose(stream);
        return explain_refusal(file, reason, problem);
    }
    file->source.fd = input->fd;
    file->source.link =
        input->pcapng ? libpcap_link(input->pcapng->first_link) : pcap_datalink(file->pcap);
    file->known_link = verbena_link_known(file->source.link);
    /* A pcapng file's later interfaces may be of use. */
    return file->known_link || input->pcapng || refuse_link(file, problem);
}

struct inspect_source *inspect_open_file(const char *path, struct inspect_problem *problem)
{
    struct file *file = inspect_new(sizeof(*file));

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
