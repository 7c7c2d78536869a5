/* What each finding says. */
#include <inttypes.h>
#include <stdio.h>

#include "inspect/analysis/internal.h"
#include "inspect/analysis/wording.h"

#define FRAMES_IN_TEXT 6
#define ONE_ROUTE_LOSSES 3 /* on each source port; fewer may be chance */

/*
 * In `what`, {from} and {to} are the path's hosts, {end} is the first QP or TCP port concerned,
 * {value}, {other} and {amount} are the finding's members, and {n one|many} is its count.
 * {tap} and {next} are the ends of its hop. {detail} is written by add_detail.
 */
/* clang-format off */
static const struct kind {
    const char *key;
    const char *what;
    const char *cause;
} kinds[INSPECT_FINDING_IDS] = {
    [INSPECT_NO_ANSWER] = {"no-answer",
        "{from} sent PSN {value} to {end} {other} times and never had an answer",
        "Every copy or every answer was lost, or the peer's QP is gone; the sender ends with "
        "'transport retry counter exceeded'. Check the peer's process, the route, and an MTU that "
        "is too small for these packets."},
    [INSPECT_REMOTE_ERROR] = {"remote-error",
        "{from} refused {n request|requests} from {to}, the first (PSN {value}) with a {detail}",
        NULL},
    [INSPECT_TERMINATE] = {"terminate",
        "{from} ended {n connection|connections} with {to} by a Terminate: {detail}",
        "The peer broke a rule of RDMA. A bad STag or bound points to a stale or wrong key, and no "
        "buffer to a receive that was posted too late."},
    [INSPECT_CORRUPTION] = {"bad-crc",
        "{n packet|packets} from {from} to {to} failed the CRC check{detail}",
        "A bad cable, optic or switch memory damages packets, or a device rewrites a field that the "
        "CRC covers. The receiver discards them."},
    [INSPECT_STALL] = {"stall",
        "{n request|requests} from {from} waited long for an answer from {to}, the first on {end}{detail}",
        "The peer is stopped or paused, or the request or its answer was lost and the ACK timeout is "
        "very long or off (0). A capture that missed just the answer looks the same."},
    [INSPECT_LOST_BETWEEN] = {"lost-between",
        "{n packet|packets} from {from} to {to} passed {tap} and did not reach {next}{detail}",
        "Look at the links and devices between these two taps: for full buffers on a priority "
        "without PFC, link errors, a filter, or an MTU that is too small."},
    [INSPECT_FABRIC_LOSS] = {"fabric-loss",
        "The fabric lost packets from {from} to {to}, which answered with {n sequence NAK|sequence "
        "NAKs}. The first asks for PSN {value}, {detail}",
        "A switch or adapter dropped them, or delivered them out of order: look for full buffers on "
        "a priority without PFC, and for link errors."},
    [INSPECT_READ_LOSS] = {"read-response-loss",
        "{to} had to ask again for {n Read response|Read responses} from {from}, first for PSN "
        "{value}, {detail}",
        "A switch or adapter dropped them: look for full buffers on a priority without PFC, and for "
        "link errors."},
    [INSPECT_TIMEOUT] = {"timeout",
        "{from} sent requests to {to} again {n time|times} with no NAK to be seen, first PSN "
        "{value}{detail}",
        "The request or its answer was lost and the ACK timeout ran out, or the timeout is shorter "
        "than the round trip."},
    [INSPECT_TCP_LOSS] = {"tcp-loss",
        "TCP retransmitted {n segment|segments} from {from} to {to}",
        "The fabric lost segments or their ACKs: look for congestion and link errors."},
    [INSPECT_SWITCH_DROPS] = {"switch-loss",
        "A switch reports through sFlow that it dropped {amount} of the packets from {from} to "
        "{to}, the first at ifIndex {other} for reason {value}",
        "The switch's documentation names the reason; 259 is a full buffer."},
    [INSPECT_TRIMMED] = {"trimmed",
        "A switch trimmed {n packet|packets} from {from} to {to}, leaving little more than the headers",
        "A queue before the capture point overflowed. The receiver discards a trimmed packet: look "
        "for congestion."},
    [INSPECT_RNR] = {"rnr",
        "{from} had no receive posted for {to} and sent {n RNR NAK|RNR NAKs}, first for PSN "
        "{value}",
        "The receiving program posts receives too late or too few. If the sender's rnr_retry runs "
        "out, its request fails."},
    [INSPECT_STRAGGLER] = {"straggler",
        "{from} answers {n request|requests} from {to} far more slowly than other hosts answer: {detail}",
        "A job waits for its slowest member. Look at that host's load, PCIe link and pause frames, "
        "and for congestion on the way to it."},
    [INSPECT_REJECTED] = {"connection-rejected",
        "{from} rejected {n connection|connections} from {to}{detail}", NULL},
    [INSPECT_CM_REPEATED] = {"connection-unanswered",
        "{from} had to repeat its connection request to {to} {n time|times}",
        "The request or the reply was lost, the peer runs no RDMA stack or a firewall blocks UDP "
        "port 4791, or the server is slow to accept."},
    [INSPECT_SLOW_CONNECT] = {"slow-connect",
        "{n connection|connections} from {from} to {to} took a second or more to set up{detail}",
        "A lost handshake message is sent again only after a long timeout. If none was repeated, a "
        "program was slow to accept or to finish connecting."},
    [INSPECT_MALFORMED] = {"malformed",
        "{n packet|packets} from {from} to {to} had an unknown opcode or impossible lengths",
        "A vendor's own opcodes, other traffic on the RDMA port, or a faulty sender."},
    [INSPECT_MTU_MISMATCH] = {"mtu-mismatch",
        "{from} uses a path MTU of {value} toward {end}, but {to} uses {other} on the way back",
        "The two QPs were given different path MTUs, and the side with the smaller one refuses full "
        "packets. Compare active_mtu in ibv_devinfo on both hosts."},
    [INSPECT_DSCP_MISMATCH] = {"dscp-mismatch",
        "{from} sends to {end} with DSCP {value}, but {to} answers with DSCP {other}",
        "The hosts set different traffic classes, or a switch rewrites one, so one direction may "
        "miss the priority that has PFC and ECN."},
    [INSPECT_PRIORITY_MISMATCH] = {"priority-mismatch",
        "{from} sends to {end} with {detail} {value}, but {to} answers with {other}",
        "The hosts map the traffic class to different priorities, or a switch rewrites one, so one "
        "direction may miss the priority that has PFC."},
    [INSPECT_PAUSES] = {"pause",
        "{host} sent {n pause frame|pause frames}{detail}",
        "Its receive buffers were filling: a slow receiver or a congested link lies behind this port."},
    [INSPECT_CONGESTION] = {"congestion",
        "Switches marked {n packet|packets} from {from} to {to} as having met congestion{detail}",
        "A queue on the way is above its ECN threshold, often because several senders converge on "
        "one port."},
    [INSPECT_CNP] = {"cnp",
        "{from} sent {n congestion notification|congestion notifications} (CNP) to {to}",
        "It received marked packets and asks the sender to slow down."},
    [INSPECT_SHARED_PORT] = {"shared-source-port",
        "Busy QPs from {from} to {to} share a UDP source port at the same time, first {value}",
        "Switches spread load by that port, so these QPs all take one path. Give them different "
        "flow labels."},
    [INSPECT_NO_RDMA] = {"no-rdma",
        "The capture holds no RDMA packets, so nothing could be checked{detail}",
        "An RDMA adapter bypasses the kernel, so a capture of its network interface misses RDMA."},
    [INSPECT_REWRITING_MIRROR] = {"rewriting-mirror",
        "Every ICRC from {from} to {to} fails, in {n packet|packets}{detail}",
        "Suspect a mirror or capture device that rewrites headers, not the link: a link that damaged "
        "every packet would carry nothing."},
    [INSPECT_MARKED_BETWEEN] = {"marked-between",
        "{n packet|packets} from {from} to {to} gained a congestion mark between {tap} and {next}",
        "The queue that is above its ECN threshold lies between these two taps."},
    [INSPECT_REWRITTEN_BETWEEN] = {"rewritten-between",
        "{n packet|packets} from {from} to {to} changed between {tap} and {next}, the first from "
        "{detail}",
        "A device there does not trust or keep the field. Past it, the traffic may be on a priority "
        "without PFC or ECN."},
    [INSPECT_UNSEEN_BETWEEN] = {"unseen-between",
        "{next} lacks {n packet|packets} from {from} to {to} that passed {tap}, and nothing shows "
        "whether they were lost or that tap missed them",
        "No acknowledgment or resend depends on just these packets."},
    [INSPECT_MISSED_BY_TAP] = {"missed-by-tap",
        "{tap} missed {n packet|packets} from {from} to {to}",
        "This is capture loss: a later tap saw them, or the peer acknowledged them."},
    [INSPECT_CAPTURE_LOSS] = {"capture-loss",
        "The capture missed {amount} of the PSNs from {from} to {to}, in {n gap|gaps}, first PSN "
        "{value}",
        "This is capture loss: the peer acknowledged them, so they were delivered. The sniffer or "
        "mirror port could not keep up; a shorter snap length helps."},
    [INSPECT_STREAM_GAPS] = {"capture-gap",
        "The capture missed {amount} bytes of TCP from {from} to {to}, in {n gap|gaps}",
        "This is capture loss: the stream went on without them being sent again. The segments in "
        "the gaps are not counted."},
    [INSPECT_SEQUENCE_GAPS] = {"sequence-gaps",
        "{amount} of the PSNs from {from} to {to} never show, in {n gap|gaps}, first PSN {value}",
        "No acknowledgment is at hand to tell whether they arrived. A reliable QP would have sent "
        "them again, so there the capture missed them; on UC it may be either."},
    [INSPECT_DOUBLED] = {"capture-duplicates",
        "The capture holds a second copy of {amount} of the packets from {from} to {to}",
        "A mirror copies both ingress and egress, or the capture spans two interfaces. The copies "
        "are left out of every other figure."},
    [INSPECT_REORDERING] = {"reordering",
        "{amount} of the packets from {from} to {to} came out of order, and no NAK followed",
        "The mirror or the capture's queues swapped them, or the adapters accept any order."},
    [INSPECT_ONE_DIRECTION] = {"one-direction",
        "The capture holds what {from} sent to {to}, but nothing of the way back",
        "The mirror copies one direction, or the way back takes another link. Pairing and latency "
        "need both."},
    [INSPECT_AMBIGUOUS] = {"unpaired",
        "Cannot pair {n QP|QPs} that {from} sends to on {to} with a QP at the other end: {detail}",
        "Each is listed alone, without latency. A capture that includes the CM handshake, or "
        "different starting PSNs, would settle it."},
    [INSPECT_CUT_FRAMES] = {"cut-frames",
        "{n packet|packets} from {from} to {to} ended early in the capture",
        "The snap length or the mirror cut them. Their headers are used, but their CRCs cannot be "
        "checked."},
    [INSPECT_SAMPLED] = {"sampled",
        "The {n packet|packets} from {from} to {to} came as sFlow samples, 1 in {value}, and "
        "stand for about {amount}",
        "Counts are of samples. Sequence, goodput and latency need every packet, and are left out."},
};
/* clang-format on */

const char *inspect_finding_key(enum inspect_finding_id id)
{
    return kinds[id].key;
}

static void add_pause_detail(FILE *text, const struct inspect_finding *finding)
{
    const char *separator = " (PFC) for priority ";

    for (unsigned i = 0; finding->other && i < 8; i++) {
        if (finding->value >> i & 1) {
            fprintf(text, "%s%u", separator, i);
            separator = ", ";
        }
    }
    fprintf(text, "%s, asking for %" PRIu64 " quanta in all",
            finding->other ? "" : " for the whole link", finding->amount);
    if (finding->host != &finding->path->source)
        fprintf(text, ", from %s", inspect_host_text(&finding->path->source).text);
}

static void add_side(FILE *text, const struct inspect_analysis *analysis,
                     enum inspect_side_of_loss side)
{
    if (side == INSPECT_SIDE_PASSED)
        fprintf(text, "which had passed %s", analysis->hops.count ? "a tap" : "the capture point");
    else if (side == INSPECT_SIDE_ABSENT)
        fprintf(text, "which the capture had not seen: it was lost before %s, or also missed there",
                analysis->hops.count ? "the first tap" : "the capture point");
    else
        fputs("and the capture cannot tell on which side of it that was lost", text);
}

static void add_loss_detail(FILE *text, const struct inspect_finding *finding)
{
    if (!(finding->value >> INSPECT_RESENT & 1))
        fprintf(text, ". %s the loss, but that tap is not known to miss packets",
                finding->value >> INSPECT_UNACKNOWLEDGED & 1
                    ? "Their service has no acknowledgments to confirm"
                    : "No resend confirms");
    if (finding->other >> INSPECT_AFTER_END & 1)
        fputs(". That tap's frames end early, but nothing is known to have passed it since", text);
    if (finding->other >> INSPECT_BEFORE_START & 1)
        fputs(". That tap's frames start late, but nothing is known to have passed it before",
              text);
    if (finding->other >> INSPECT_OTHER_FLOWS & 1)
        fputs(". For some QPs that tap saw no packet at all, and they may take another route",
              text);
}

static void add_rewrite_detail(FILE *text, uint32_t change)
{
    static const char *const fields[] = {[INSPECT_FIELD_DSCP] = "DSCP",
                                         [INSPECT_FIELD_ECN] = "ECN",
                                         [INSPECT_FIELD_PRIORITY] = "VLAN priority"};

    fprintf(text, "%s %u to %u", fields[change >> 16], change >> 8 & 0xff, change & 0xff);
}

static void add_census(FILE *text, const struct inspect_census *census)
{
    struct inspect_census_text held = inspect_census_text(census);
    size_t length = strlen(held.text);

    while (length && held.text[length - 1] == ' ')
        length--;
    fprintf(text, ".%s%.*s", length ? " " : "", (int)length, held.text);
}

static const char *tap_name(const struct inspect_analysis *analysis, uint8_t tap)
{
    return analysis->taps->taps[tap].name;
}

static void add_detail(FILE *text, const struct inspect_analysis *analysis,
                       const struct inspect_finding *finding)
{
    const char *reason = verbena_cm_reason_name((uint16_t)finding->value);

    switch (finding->id) {
    case INSPECT_REMOTE_ERROR:
        fputs(verbena_syndrome_name((uint8_t)finding->other), text);
        break;
    case INSPECT_TERMINATE:
        fputs(verbena_terminate_name((uint16_t)finding->value), text);
        break;
    case INSPECT_CORRUPTION:
        if (finding->hop)
            fprintf(text, " at %s, having passed it at %s", tap_name(analysis, finding->hop->to),
                    tap_name(analysis, finding->hop->from));
        break;
    case INSPECT_STALL:
        if (finding->amount)
            fprintf(text, "; %s none when the capture or the connection ended",
                    inspect_count_text(finding->amount, "still had", "still had").text);
        break;
    case INSPECT_LOST_BETWEEN:
        add_loss_detail(text, finding);
        break;
    case INSPECT_FABRIC_LOSS:
    case INSPECT_READ_LOSS:
        add_side(text, analysis, finding->other);
        break;
    case INSPECT_TIMEOUT:
        if (finding->other)
            fprintf(text, ", whose answer had passed %s",
                    analysis->hops.count ? "a tap" : "the capture point");
        break;
    case INSPECT_NO_RDMA:
        add_census(text, analysis->census);
        break;
    case INSPECT_STRAGGLER:
        fprintf(text, "the median is %s, against %s", inspect_duration_text(finding->amount).text,
                inspect_duration_text(finding->value).text);
        break;
    case INSPECT_SLOW_CONNECT:
        if (finding->value)
            fprintf(text, ", the first to port %u", finding->value);
        fprintf(text, "; it waited for %s",
                finding->other == INSPECT_WAIT_TCP   ? "TCP's handshake and the MPA Request"
                : finding->other == INSPECT_WAIT_RTU ? "the client's RTU"
                                                     : "the server's reply");
        break;
    case INSPECT_PRIORITY_MISMATCH:
        fputs(finding->flow->protocol == VERBENA_PROTOCOL_IB ? "service level" : "VLAN priority",
              text);
        break;
    case INSPECT_REWRITTEN_BETWEEN:
        add_rewrite_detail(text, finding->value);
        break;
    case INSPECT_REJECTED:
        if (finding->value)
            fprintf(text, ", the first for reason %u, %s", finding->value,
                    reason ? reason : "unknown");
        break;
    case INSPECT_PAUSES:
        add_pause_detail(text, finding);
        break;
    case INSPECT_CONGESTION:
        if (finding->flow->protocol == VERBENA_PROTOCOL_ROCEV2 && finding->path->reverse->packets &&
            !inspect_finding_on(finding->path->reverse, INSPECT_CNP))
            fputs(", and no CNP came back, so congestion control may be off", text);
        break;
    case INSPECT_REWRITING_MIRROR:
        if (finding->other)
            fprintf(text, "; the first would hold with UDP source port %u", finding->value);
        break;
    default:
        fputs(finding->other ? "several use the same PSNs at the same time"
                             : "no response matches a request",
              text);
    }
}

static const char *cause_of(const struct inspect_finding *finding)
{
    if (kinds[finding->id].cause)
        return kinds[finding->id].cause;
    if (finding->id == INSPECT_REJECTED && finding->value == VERBENA_CM_REJ_INVALID_SERVICE_ID)
        return "Nothing listens on that port.";
    if (finding->id == INSPECT_REJECTED)
        return !finding->value || finding->value == VERBENA_CM_REJ_CONSUMER
                   ? "The program refused the connection; its log, or the private data, says why."
                   : "The connection manager could not accept the request's parameters, or gave "
                     "up.";
    if (finding->other == VERBENA_NAK_REMOTE_ACCESS)
        return "The rkey is wrong or stale, the range lies outside the region, or the region or QP "
               "lacks the access right. Both QPs go to the error state.";
    if (finding->other == VERBENA_NAK_INVALID_REQUEST)
        return "The message is longer than the receive, the operation is not enabled on the QP, or "
               "more Reads are outstanding than it allows. Both QPs go to the error state.";
    return "The responder failed in its own work, often at a receive with a bad lkey. Both QPs go "
           "to the error state.";
}

/* Writes one placeholder, given from after its opening brace. */
static void add_placeholder(FILE *text, const struct inspect_analysis *analysis,
                            const struct inspect_finding *finding, const char *name)
{
    const char *many = strchr(name, '|');

    if (!strncmp(name, "from}", 5))
        fputs(inspect_host_text(&finding->path->source).text, text);
    else if (!strncmp(name, "host}", 5))
        fputs(inspect_host_text(finding->host).text, text);
    else if (!strncmp(name, "tap}", 4))
        fputs(tap_name(analysis, finding->hop->from), text);
    else if (!strncmp(name, "next}", 5))
        fputs(tap_name(analysis, finding->hop->to), text);
    else if (!strncmp(name, "to}", 3))
        fputs(inspect_host_text(&finding->path->destination).text, text);
    else if (!strncmp(name, "end}", 4))
        fputs(inspect_receiver_text(finding->flow).text, text);
    else if (!strncmp(name, "value}", 6))
        fprintf(text, "%u", finding->value);
    else if (!strncmp(name, "other}", 6))
        fprintf(text, "%u", finding->other);
    else if (!strncmp(name, "amount}", 7))
        fprintf(text, "%" PRIu64, finding->amount);
    else if (!strncmp(name, "detail}", 7))
        add_detail(text, analysis, finding);
    else if (finding->occurrences == 1)
        fprintf(text, "1 %.*s", (int)(many - name - 2), name + 2);
    else
        fprintf(text, "%" PRIu64 " %.*s", finding->occurrences, (int)strcspn(many + 1, "}"),
                many + 1);
}

/* "frames 28, 32 and 70", or "frames 28 and 70 of a.pcap, 31 of b.pcap". */
static void add_frames(FILE *text, const struct inspect_analysis *analysis,
                       const struct inspect_finding *finding)
{
    const struct inspect_taps *taps = analysis->taps;
    unsigned count = UTIL_MIN(finding->frame_count, FRAMES_IN_TEXT);
    bool more = count < finding->frame_count || finding->more_frames, named = false;

    fputs(count > 1 ? "frames" : "frame", text);
    for (unsigned i = 0; i < count; i++) {
        struct inspect_frame_place place = inspect_frame_place(taps, finding->frames[i]);
        bool last = i + 1 == count;

        fprintf(text, "%s %" PRIu64,
                !i                        ? ""
                : last && !more && !named ? " and"
                                          : ",",
                place.number);
        named = taps && taps->file_count > 1 &&
                (last || inspect_frame_place(taps, finding->frames[i + 1]).file != place.file);
        if (named)
            fprintf(text, " of %s", place.file->name);
    }
    fputs(more ? " and more" : "", text);
}

static void add_pause_time(FILE *text, const struct inspect_analysis *analysis,
                           const struct inspect_finding *finding)
{
    if (!finding->out_of)
        return;
    fprintf(text, " That stops the link for %s, %.3g%% of the time",
            inspect_duration_text(finding->cost).text, 100 * inspect_finding_share(finding));
    if (finding->assumes_speed && !analysis->link_gbits)
        fprintf(text, ", if it runs at %d Gbit/s: the capture does not say, so give --link-speed",
                INSPECT_ASSUMED_GBITS);
    fputc('.', text);
}

static void add_harm(FILE *text, const struct inspect_finding *finding)
{
    bool of_requests = finding->id == INSPECT_STALL || finding->id == INSPECT_STRAGGLER;

    if (finding->out_of)
        fprintf(text, " That is %.3g%% of %s.", 100 * inspect_finding_share(finding),
                inspect_count_text(finding->out_of, of_requests ? "request" : "packet",
                                   of_requests ? "requests" : "packets")
                    .text);
    if (finding->cost)
        fprintf(text, " The %s waited %s in all.",
                finding->id == INSPECT_SLOW_CONNECT               ? "client"
                : of_requests || finding->id == INSPECT_READ_LOSS ? "requester"
                                                                  : "sender",
                inspect_duration_text(finding->cost).text);
}

static void add_worst(FILE *text, const struct inspect_finding *finding)
{
    if (!finding->out_of || !finding->worst[0])
        return;
    for (size_t i = 0; i < INSPECT_WORST_FLOWS && finding->worst[i]; i++) {
        const struct inspect_flow *flow = finding->worst[i]->flow;

        fprintf(text, "%s %" PRIu64 " to %s", i ? ";" : " Worst:", finding->worst[i]->occurrences,
                inspect_receiver_text(flow).text);
        if (flow->protocol == VERBENA_PROTOCOL_ROCEV2 || flow->protocol == VERBENA_PROTOCOL_TCP)
            fprintf(text, " from source port %u", inspect_source_port(flow));
    }
    fputs(".", text);
    if (finding->other_ports >= finding->ports && finding->ports &&
        finding->occurrences >= ONE_ROUTE_LOSSES * (uint64_t)finding->ports)
        fprintf(text, " It touches only %u of %u source ports, which points to one route.",
                finding->ports, finding->ports + finding->other_ports);
}

struct inspect_sentences inspect_finding_text(const struct inspect_analysis *analysis,
                                              const struct inspect_finding *finding)
{
    struct inspect_sentences sentences = {.cause = cause_of(finding)};
    FILE *text = fmemopen(sentences.what, sizeof(sentences.what) - 1, "w");

    if (!text)
        return sentences;
    for (const char *at = kinds[finding->id].what; *at; at++) {
        if (*at == '{') {
            add_placeholder(text, analysis, finding, at + 1);
            at += strcspn(at, "}");
        } else {
            fputc(*at, text);
        }
    }
    if (!finding->host) {
        fclose(text);
        return sentences;
    }
    fputs(" (", text);
    if (finding->flows > 1 && finding->id != INSPECT_AMBIGUOUS)
        fprintf(text, "%u %s; ", finding->flows,
                finding->flow && finding->flow->protocol == VERBENA_PROTOCOL_TCP ? "connections"
                                                                                 : "QPs");
    add_frames(text, analysis, finding);
    fputs(").", text);
    if (finding->id == INSPECT_PAUSES)
        add_pause_time(text, analysis, finding);
    else
        add_harm(text, finding);
    add_worst(text, finding);
    fclose(text);
    return sentences;
}
