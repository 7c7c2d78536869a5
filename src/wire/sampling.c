#include "wire/sampling.h"

#include "wire/bytes.h"

#define REORDERING_MS 10000
#define MAX_LOST (1U << 20) /* in a row; a longer jump is a restart */

uint64_t wire_sampler_weigh(struct wire_sampler *sampler, const struct verbena_sflow_sample *sample,
                            uint32_t uptime_ms, uint64_t *lost)
{
    const struct wire_sampler last = *sampler;
    uint64_t rate = sample->type == VERBENA_SFLOW_DISCARD ? 1 : sample->sampling_rate;
    uint32_t step = sample->sequence - last.sequence, dropped = sample->drops - last.drops;

    /* A sample that was overtaken on its way has been made up for. */
    if (last.started && step > INT32_MAX && last.uptime_ms - uptime_ms < REORDERING_MS &&
        last.skipped) {
        sampler->skipped--;
        return 0;
    }
    *sampler = (struct wire_sampler){true,          sample->sequence, sample->sample_pool,
                                     sample->drops, uptime_ms,        last.skipped};
    if (!last.started || !step || step > MAX_LOST || dropped > MAX_LOST)
        return rate;

    /* Some agents give a dropped sample a number, and some do not. */
    uint32_t missing = step - 1 > dropped ? step - 1 : dropped;
    uint32_t pool = sample->sample_pool - last.pool;

    if (!missing)
        return rate;
    sampler->skipped = step - 1;
    *lost += missing;
    /* The pool is exact, if the agent keeps one. */
    return pool && pool <= INT32_MAX ? pool : rate * (missing + 1);
}

uint64_t wire_directions_count(struct wire_directions *directions,
                               const struct verbena_sflow_sample *sample, uint64_t weight)
{
    bool egress = sample->source_type == 0 && sample->output &&
                  sample->source_index == sample->output && sample->input != sample->output;
    uint64_t *own = egress ? &directions->egress : &directions->ingress;
    uint64_t other = egress ? directions->ingress : directions->egress;
    uint64_t before = *own > other ? *own : other;

    *own += weight;
    return *own > before ? *own - before : 0;
}

const char *wire_drop_reason_name(uint32_t reason)
{
    /* The first are the codes of ICMP's "destination unreachable". */
    static const char *const routing[] = {"net_unreachable", "host_unreachable",
                                          "protocol_unreachable", "port_unreachable",
                                          "frag_needed"};
    static const char *const switching[] = {"unknown",
                                            "ttl_exceeded",
                                            "acl",
                                            "no_buffer_space",
                                            "red",
                                            "traffic_shaping",
                                            "pkt_too_big",
                                            "src_mac_is_multicast",
                                            "vlan_tag_mismatch",
                                            "ingress_vlan_filter",
                                            "ingress_spanning_tree_filter"};

    if (reason < WIRE_COUNT(routing))
        return routing[reason];
    return reason - WIRE_DROP_UNKNOWN < WIRE_COUNT(switching)
               ? switching[reason - WIRE_DROP_UNKNOWN]
               : NULL;
}
