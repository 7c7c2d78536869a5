/* How much each finding matters: its share, its worst flows and its severity. */
#include "inspect/analysis/internal.h"
#include "inspect/analysis/wording.h"

/* Congestion control is at work in any busy fabric. Below this, it is only information. */
#define HARMFUL_SHARE 0.01
#define HARMFUL_MARKS 3

/* The packets and the requests that a path's flows sent, each once. */
static void count_packets(struct inspect_analysis *analysis)
{
    for (size_t i = 0; i < analysis->flows.count; i++) {
        const struct inspect_flow *flow = analysis->flows.items[i];

        flow->path->originals += flow->counts[INSPECT_PACKETS];
        for (size_t k = 0; k < INSPECT_OPERATIONS; k++)
            flow->path->requests += flow->operations[k];
    }
}

static uint64_t whole_of(const struct inspect_analysis *analysis,
                         const struct inspect_finding *finding)
{
    const struct inspect_path *path = finding->path;

    switch (finding->id) {
    case INSPECT_PAUSES:
        return analysis->last_time - analysis->first_time;
    case INSPECT_STRAGGLER:
        return finding->out_of;
    case INSPECT_STALL:
        return path->requests < finding->occurrences ? 0 : path->requests;
    case INSPECT_CORRUPTION:
    case INSPECT_LOST_BETWEEN:
    case INSPECT_FABRIC_LOSS:
    case INSPECT_READ_LOSS:
    case INSPECT_TIMEOUT:
    case INSPECT_TCP_LOSS:
    case INSPECT_CONGESTION:
    case INSPECT_MARKED_BETWEEN:
    case INSPECT_REWRITTEN_BETWEEN:
        return path->originals < finding->occurrences ? 0 : path->originals;
    case INSPECT_RNR:
    case INSPECT_CNP: /* these answer the packets that come the other way */
        return path->reverse->originals < finding->occurrences ? 0 : path->reverse->originals;
    default:
        return 0;
    }
}

double inspect_finding_share(const struct inspect_finding *finding)
{
    uint64_t part = finding->id == INSPECT_PAUSES ? finding->cost : finding->occurrences;

    return finding->out_of ? UTIL_MIN((double)part / (double)finding->out_of, 1) : -1;
}

static enum inspect_severity severity_of(const struct inspect_finding *finding)
{
    double share = inspect_finding_share(finding);
    bool slight = share >= 0 && share < HARMFUL_SHARE;

    if (finding->id == INSPECT_CONGESTION || finding->id == INSPECT_CNP)
        return slight || finding->occurrences < HARMFUL_MARKS ? INSPECT_INFO : INSPECT_WARNING;
    if (finding->id == INSPECT_PAUSES)
        return slight ? INSPECT_INFO : INSPECT_WARNING;
    if (finding->id <= INSPECT_CORRUPTION)
        return INSPECT_ERROR;
    return finding->id <= INSPECT_REWRITING_MIRROR ? INSPECT_WARNING : INSPECT_INFO;
}

static bool is_worse(const struct inspect_part *a, const struct inspect_part *b)
{
    return !b ||
           (a->occurrences != b->occurrences ? a->occurrences > b->occurrences : a->cost > b->cost);
}

static void rank(const struct inspect_part *part)
{
    const struct inspect_part **worst = part->finding->worst;

    for (size_t i = 0; part && i < INSPECT_WORST_FLOWS; i++) {
        if (is_worse(part, worst[i])) {
            const struct inspect_part *displaced = worst[i];

            worst[i] = part;
            part = displaced;
        }
    }
}

static bool is_loss(enum inspect_finding_id id)
{
    return id >= INSPECT_LOST_BETWEEN && id <= INSPECT_TIMEOUT;
}

static uint64_t port_key(const struct inspect_finding *finding, const struct inspect_flow *flow)
{
    return util_mix((uintptr_t)finding, flow->source_port);
}

/* Switches choose a route by the source port, so loss that spares other ports lies on one route. */
static void count_ports(const struct inspect_analysis *analysis)
{
    struct util_table counted = {0};

    for (size_t i = 0; i < analysis->flows.count; i++) {
        struct inspect_flow *flow = analysis->flows.items[i];

        for (struct inspect_part *part = flow->parts; part; part = part->next) {
            if (!is_loss(part->finding->id) || part->finding->path != flow->path ||
                util_table_get(&counted, port_key(part->finding, flow)))
                continue;
            util_put(&counted, port_key(part->finding, flow), flow);
            part->finding->ports++;
        }
    }
    for (size_t i = 0; counted.count && i < analysis->flows.count; i++) {
        struct inspect_flow *flow = analysis->flows.items[i];

        if (flow->protocol != VERBENA_PROTOCOL_ROCEV2 || flow->management ||
            !flow->counts[INSPECT_PAYLOAD_BYTES])
            continue;
        for (struct inspect_finding *finding = flow->path->findings; finding;
             finding = finding->next) {
            if (!finding->ports || util_table_get(&counted, port_key(finding, flow)))
                continue;
            util_put(&counted, port_key(finding, flow), flow);
            finding->other_ports++;
        }
    }
    util_table_clear(&counted);
}

void inspect_weigh_findings(struct inspect_analysis *analysis)
{
    count_packets(analysis);
    count_ports(analysis);
    for (size_t i = 0; i < analysis->flows.count; i++) {
        const struct inspect_flow *flow = analysis->flows.items[i];

        /* A NAK from a QP that is not paired does not say which QP lost the packet. */
        for (const struct inspect_part *part = flow->parts; part; part = part->next)
            if (!flow->management && part->occurrences &&
                (part->finding->id != INSPECT_FABRIC_LOSS || part->finding->path == flow->path))
                rank(part);
    }
    for (size_t i = 0; i < analysis->findings.count; i++) {
        struct inspect_finding *finding = analysis->findings.items[i];

        finding->out_of = whole_of(analysis, finding);
        finding->severity = severity_of(finding);
    }
}
