#include "watch/findings/table.h"

#include <string.h>

#include "common/util/hash.h"

const struct rule rule_table[RULE_COUNT] = {
    [RULE_BUFFER_CHANGED] =
        {
            .name = "buffer-changed",
            .mistake = "The program changes bytes that a request, not inline, may still read.",
            .effect = "The buffer is read at any time until the request completes, and "
                      "again if RC resends, so the peer may get the new bytes or a mixture.",
            .remedy = "Poll the request's completion first, or a later one of its queue if it is "
                      "unsignalled. Or use another buffer, or send the data inline.",
        },
    [RULE_BUFFER_FREED] =
        {
            .name = "buffer-freed",
            .mistake = "The program frees or unmaps a buffer that a request of a live QP owns.",
            .effect = "The request goes on using the pages: it sends what their next owner puts "
                      "there, or writes over it.",
            .remedy = "Poll the request's completion first. To end early, destroy or reset the "
                      "QP, or move it to the error state.",
        },
    [RULE_STALE_REGION] =
        {
            .name = "stale-region",
            .mistake = "The program, or a peer, uses a region whose memory has been unmapped or "
                       "replaced.",
            .effect =
                "The region still means the old pages, which are pinned. The request succeeds, "
                "but sends old data, or puts data where the program cannot see it.",
            .remedy = "Deregister the region when its memory goes, and register the new memory. "
                      "A registration cache must hear of every unmapping.",
        },
    [RULE_MISSING_FENCE] =
        {
            .name = "missing-fence",
            .mistake = "A request reads bytes that an earlier Read or atomic of its QP has yet to "
                       "write.",
            .effect = "The request starts without waiting for the response, and sends "
                      "what the buffer held before.",
            .remedy = "Post the request with IBV_SEND_FENCE and not inline, or poll the earlier "
                      "one's completion first.",
        },
    [RULE_QUEUE_FULL] =
        {
            .name = "queue-full",
            .mistake = "The send queue is full, and no request in it is signalled.",
            .effect = "Only a polled completion frees places in the queue, so every further post "
                      "fails with ENOMEM.",
            .remedy = "Signal at least one request in every queue's length, and poll for it.",
        },
    [RULE_CQ_OVERFLOW] =
        {
            .name = "cq-overflow",
            .mistake = "A CQ holds more completions than the program asked for. It is a warning "
                       "if it only could.",
            .effect = "One with no spare entries raises IBV_EVENT_CQ_ERR, and the CQ and "
                      "its QPs stop working.",
            .remedy = "Make the CQ as large as all the queues that complete on it, or keep fewer "
                      "requests outstanding.",
        },
    [RULE_READ_DEPTH] =
        {
            .name = "read-depth",
            .needs = RULE_NEEDS_PEER,
            .mistake = "More Reads and atomics are under way than the peer allows.",
            .effect = "The peer refuses the one too many as an invalid request, and both QPs fail.",
            .remedy = "Keep max_rd_atomic (initiator_depth) at or below the peer's "
                      "max_dest_rd_atomic (responder_resources).",
        },
    [RULE_PATH_MISMATCH] =
        {
            .name = "path-mismatch",
            .needs = RULE_NEEDS_PEER,
            .mistake = "The two ends disagree on MTU, PSN or GID, or the MTU exceeds the port's.",
            .effect = "Packets are dropped or refused, and a request fails once its retries have "
                      "run out. With a wrong MTU, small messages still pass.",
            .remedy = "Exchange these values before connecting, and use the smaller of the two "
                      "ports' active MTUs.",
        },
    [RULE_NO_RECEIVE] =
        {
            .name = "no-receive",
            .needs = RULE_NEEDS_PEER,
            .mistake = "A message meets no receive, and its sender does not retry for long enough.",
            .effect = "On RC the Send fails, and its QP with it. iWARP ends the connection. UC and "
                      "UD drop the message.",
            .remedy = "Post the receive before the peer can send: before connecting, or before "
                      "the message that it answers.",
        },
    [RULE_MISSED_WAKEUP] =
        {
            .name = "missed-wakeup",
            .mistake = "The program sleeps on a CQ that is not armed and not empty. It is a "
                       "warning if only NVIDIA's late event saves it.",
            .effect = "No event comes for a completion that arrived before the CQ was armed, so "
                      "the program may sleep for ever.",
            .remedy = "Arm the CQ, then poll it until it is empty, and only then sleep.",
        },
    [RULE_UNACKED_EVENT] =
        {
            .name = "unacked-event",
            .mistake = "A destroy waits for an event that was never acknowledged.",
            .effect = "The call never returns.",
            .remedy = "Acknowledge every event that was read, with ibv_ack_cq_events, "
                      "ibv_ack_async_event or rdma_ack_cm_event, before the destroy.",
        },
    [RULE_NOT_PORTABLE] =
        {
            .name = "not-portable",
            .severity = RULE_WARNING,
            .mistake = "The program exceeds some adapter's limits or features, or sends an lkey "
                       "as an rkey.",
            .effect = "The call or the request fails on those adapters.",
            .remedy = "Take limits and features from ibv_query_device, and give peers the "
                      "region's rkey.",
        },
    [RULE_MEMLOCK] =
        {
            .name = "memlock",
            .severity = RULE_WARNING,
            .mistake = "The program pins more memory than `ulimit -l` allows.",
            .effect = "The registration fails with ENOMEM, unless the process has "
                      "CAP_IPC_LOCK.",
            .remedy = "Raise the limit, or register less at a time.",
        },
    [RULE_FORK] =
        {
            .name = "fork",
            .severity = RULE_WARNING,
            .mistake = "The program forks with registered memory, unprepared.",
            .effect = "Before Linux 5.12, a page that the parent then writes is copied, and the "
                      "adapter goes on using the old one.",
            .remedy = "Call ibv_fork_init before the first registration, set RDMAV_FORK_SAFE=1, "
                      "or use posix_spawn.",
        },
    [RULE_LEAK] =
        {
            .name = "leak",
            .severity = RULE_WARNING,
            .mistake = "The program leaves objects that it has not destroyed.",
            .effect = "They hold pinned memory and the adapter's resources until the process ends.",
            .remedy = "Destroy each object when it has served, in the reverse order of creation.",
        },
};

const char *rule_severity_name(enum rule_severity severity)
{
    return severity == RULE_ERROR ? "error" : "warning";
}

uint64_t rule_hash_wording(uint64_t hash, const char *text)
{
    for (const char *at = text; *at; at++) {
        if (*at >= '0' && *at <= '9')
            at += strspn(at, "0123456789abcdefx.") - 1;
        else
            hash = util_hash(hash, at, 1);
    }
    return hash;
}
