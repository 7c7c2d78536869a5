/* A network interface, through libpcap. */
#include <pcap/pcap.h>
#include <verbena/wire.h>

#include "common/util/clock.h"
#include "inspect/source/source.h"

#define KERNEL_BUFFER (32 << 20)
#define TIMEOUT_MS 50

struct interface {
    struct inspect_source source;
    pcap_t *pcap;
};

static enum inspect_read read_record(struct inspect_source *source, struct inspect_record *record,
                                     struct inspect_problem *problem)
{
    pcap_t *pcap = ((struct interface *)source)->pcap;
    struct pcap_pkthdr *header;
    int result = pcap_next_ex(pcap, &header, &record->bytes);

    if (result == 0)
        return INSPECT_READ_WAIT;
    if (result < 0) {
        inspect_fail(problem, "cannot go on capturing on %s: %s", source->name, pcap_geterr(pcap));
        return INSPECT_READ_FAILED;
    }
    record->time = (uint64_t)header->ts.tv_sec * UTIL_SECOND + (uint64_t)header->ts.tv_usec;
    record->captured = header->caplen;
    record->length = header->len;
    return INSPECT_READ_RECORD;
}

static int64_t drops(struct inspect_source *source)
{
    struct pcap_stat counts;

    if (pcap_stats(((struct interface *)source)->pcap, &counts))
        return -1;
    return counts.ps_drop;
}

/* Only spares the copying: every frame still passes the filter afterwards. */
static void prefilter(struct inspect_source *source, const char *expression)
{
    pcap_t *pcap = ((struct interface *)source)->pcap;
    struct bpf_program program;

    if (!pcap_compile(pcap, &program, expression, 1, PCAP_NETMASK_UNKNOWN)) {
        pcap_setfilter(pcap, &program);
        pcap_freecode(&program);
    }
}

static void close_interface(struct inspect_source *source)
{
    struct interface *interface = (struct interface *)source;

    if (interface->pcap)
        pcap_close(interface->pcap);
    free(interface);
}

static bool start(struct interface *interface, const struct inspect_live_options *options,
                  struct inspect_problem *problem)
{
    const char *name = interface->source.name;
    char reason[PCAP_ERRBUF_SIZE];
    pcap_t *pcap = interface->pcap = pcap_create(name, reason);

    if (!pcap)
        return inspect_fail(problem, "cannot capture on %s: %s", name, reason);
    pcap_set_snaplen(pcap, (int)options->snap);
    pcap_set_promisc(pcap, options->promiscuous);
    pcap_set_buffer_size(pcap, KERNEL_BUFFER);
    pcap_set_timeout(pcap, TIMEOUT_MS);
    pcap_set_tstamp_precision(pcap, PCAP_TSTAMP_PRECISION_NANO);

    int result = pcap_activate(pcap);

    if (result == PCAP_ERROR_PERM_DENIED)
        return inspect_fail(
            problem,
            "no permission to capture on %s: that takes root or CAP_NET_RAW. "
            "`verbena dump -i verbena0` and `verbena run --capture FILE` need neither",
            name);
    if (result < 0)
        return inspect_fail(problem, "cannot capture on %s: %s", name,
                            *pcap_geterr(pcap) ? pcap_geterr(pcap) : pcap_statustostr(result));
    if (pcap_setnonblock(pcap, 1, reason))
        return inspect_fail(problem, "cannot capture on %s: %s", name, reason);
    /* Only the newer cooked header names each packet's interface. */
    if (pcap_datalink(pcap) == DLT_LINUX_SLL)
        pcap_set_datalink(pcap, DLT_LINUX_SLL2);
    interface->source.fd = pcap_get_selectable_fd(pcap);
    interface->source.link = pcap_datalink(pcap);
    return verbena_link_known(interface->source.link) ||
           inspect_fail(problem, "%s has link type %d, which is not supported", name,
                        interface->source.link);
}

struct inspect_source *inspect_open_interface(const char *name,
                                              const struct inspect_live_options *options,
                                              struct inspect_problem *problem)
{
    struct interface *interface = util_allocate(sizeof(*interface));

    interface->source = (struct inspect_source){
        .read = read_record,
        .close = close_interface,
        .drops = drops,
        .prefilter = prefilter,
        .live = true,
        .hint = "An RDMA adapter bypasses the kernel's interface: name the RDMA device instead "
                "(-i mlx5_0), or use a switch's mirror port or sFlow. Verbena's programs on one "
                "host talk through shared memory: use -i verbena0, or run them with --wire.",
    };
    snprintf(interface->source.name, sizeof(interface->source.name), "%s", name);
    if (start(interface, options, problem))
        return &interface->source;
    close_interface(&interface->source);
    return NULL;
}
