/*
 * Packets whose IPv4 id was not predicted. The next packet from the same address may confirm one,
 * and only that packet, since each further chance would weaken the ICRC. See docs/roce.md.
 */
#include "device/roce/packet/internal.h"

/* With the CM's timeout, the sender has sent the packet again by then. */
#define LONGEST_HOLD UTIL_SECOND

#define for_each_doubt(doubt, stage)                                                   \
    for (struct packet_doubt * (doubt) = (stage)->doubts;                              \
         (stage)->doubt_count && (doubt) < (stage)->doubts + PACKET_DOUBTS; (doubt)++) \
        if ((doubt)->receiver)

static struct roce_arrival arrival_of(const struct packet_doubt *doubt)
{
    struct roce_arrival arrival = {.route = &doubt->route, .psns = 1, .ipv4_id = doubt->id};

    verbena_ib_parse(&arrival.packet, doubt->bytes, doubt->length);
    return arrival;
}

static bool is_overdue(const struct packet_stage *stage, const struct packet_doubt *doubt)
{
    return doubt->held_until && engine_now(stage->roce->engine) >= doubt->held_until;
}

static void settle(struct packet_stage *stage, struct packet_doubt *doubt)
{
    /* Its QP has moved to another engine while it was held. Catching up comes back to it. */
    if (doubt->held_until && roce_is_stray(stage->roce, doubt->bytes)) {
        roce_note_stray(stage->roce);
        return;
    }
    packet_receiver *receiver = doubt->receiver;
    struct roce_arrival arrival = arrival_of(doubt);

    doubt->receiver = NULL;
    stage->doubt_count--;
    if (is_overdue(stage, doubt) || (!doubt->confirmed && roce_ask_again(stage->roce, &arrival)))
        roce_packet_count_dropped(stage, &doubt->route, doubt->length);
    else
        receiver(stage, &arrival);
}

void roce_doubt_add(struct packet_stage *stage, struct roce_arrival *arrival, const uint8_t *bytes,
                    size_t length, packet_receiver *receiver)
{
    if (stage->doubt_count == PACKET_DOUBTS) {
        if (roce_ask_again(stage->roce, arrival))
            roce_packet_count_dropped(stage, arrival->route, length);
        else
            receiver(stage, arrival);
        return;
    }
    struct packet_doubt *doubt = stage->doubts;

    while (doubt->receiver)
        doubt++;
    stage->doubt_count++;
    doubt->receiver = receiver;
    doubt->route = *arrival->route;
    doubt->id = arrival->ipv4_id;
    doubt->followed = doubt->confirmed = false;
    doubt->held_until = 0;
    doubt->length = length;
    memcpy(doubt->bytes, bytes, length);
}

void roce_doubts_follow(struct packet_stage *stage, const struct verbena_route *route, uint16_t id)
{
    for_each_doubt (doubt, stage) {
        if (!util_address_equal(&route->source, &doubt->route.source))
            continue;
        if (!doubt->followed)
            doubt->confirmed = (uint16_t)(id - doubt->id - 1) < IPV4_ID_STEP;
        doubt->followed = true;
        settle(stage, doubt);
    }
}

/* Not for another engine's QP, whose next packet may be steered past this stage. */
static bool hold(struct packet_stage *stage, struct packet_doubt *doubt)
{
    if (doubt->followed || stage->roce->foreign_lanes >> roce_lane_of(doubt->bytes) & 1)
        return false;
    if (doubt->held_until)
        return !is_overdue(stage, doubt);
    struct roce_arrival arrival = arrival_of(doubt);

    if (!roce_ask_for_next(stage->roce, &arrival))
        return false;
    doubt->held_until = engine_now(stage->roce->engine) + LONGEST_HOLD;
    return true;
}

void roce_doubts_review(struct packet_stage *stage)
{
    for_each_doubt (doubt, stage) {
        if (!hold(stage, doubt))
            settle(stage, doubt);
    }
}

void roce_doubts_forget(struct packet_stage *stage)
{
    for_each_doubt (doubt, stage) {
        doubt->receiver = NULL;
        stage->doubt_count--;
    }
}
