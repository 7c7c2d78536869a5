/*
 * Finds packets that a congested switch has trimmed to their headers instead of dropping them.
 *
 * A switch that corrects the IP length and leaves UDP's shows it plainly. One that corrects neither
 * or both makes a packet that looks like a mirror's cut copy, or like a damaged one. Those keep
 * their DSCP, whereas a switch gives trimmed packets one of their own.
 */
#pragma once

#include "inspect/decode/event.h"

struct inspect_trimming {
    /* The latest sound packet with a payload, by hosts and QP. */
    struct inspect_trimming_flow {
        uint32_t tag;
        uint16_t longest;
        uint8_t dscp;
    } flows[4096];
};

static inline bool inspect_is_trimmed(struct inspect_trimming *trimming,
                                      const struct inspect_event *event)
{
    const struct verbena_packet *packet = event->packet;
    uint64_t key = event->hosts + packet->ib.dest_qp;
    struct inspect_trimming_flow *flow = &trimming->flows[key % UTIL_COUNT(trimming->flows)];
    uint32_t tag = (uint32_t)(key >> 32) | 1;
    uint8_t dscp = event->frame->route.traffic_class >> 2;

    if (event->extra->shortened == WIRE_SHORT_DATAGRAM)
        return true;
    if (!packet->ib.payload_length || verbena_opcodes[packet->ib.opcode].kind == VERBENA_KIND_CNP)
        return false;
    if (event->extra->shortened == WIRE_SHORT_FRAME)
        return flow->tag == tag && flow->dscp != dscp;
    if (packet->icrc == VERBENA_CHECK_BAD)
        return flow->tag == tag && flow->dscp != dscp && packet->length < flow->longest;
    *flow = (struct inspect_trimming_flow){
        tag, UTIL_MAX(flow->tag == tag ? flow->longest : 0, (uint16_t)packet->length), dscp};
    return false;
}
