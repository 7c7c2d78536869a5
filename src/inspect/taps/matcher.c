#include "inspect/taps/matcher.h"

#include "common/util/clock.h"
#include "inspect/taps/routes.h"

enum {
    RING = 1 << 17,
    /* The rest of the ring remembers what has been handed on, so that a late copy is still one. */
    HELD_MAX = RING / 4 * 3,
    HELD_BYTES_MAX = 64 << 20,
    CANDIDATES_MAX = 64,
    /* TCP is cut differently at each tap, so its segments are found by the block they start in. */
    BLOCK_SHIFT = 16,
    SEGMENTS_SEARCHED = 1024,
    DEPTH_MAX = INSPECT_OBSERVATIONS_MAX,
};

#define DELAY_MAX (10 * UTIL_SECOND)

/* A frame with packets that no tap had shown. They have consecutive serial numbers. */
struct held_frame {
    struct inspect_record record;
    uint64_t first;
    uint32_t count;
    uint8_t bytes[];
};

struct packet {
    struct inspect_identity identity;
    uint64_t index_key;
    uint64_t earlier; /* the serial number of the last with the same index key, or 0 */
    struct inspect_route *route;
    struct held_frame *frame; /* NULL once it has been handed on */
    /*
     * A packet that the first taps missed turns up late. It is handed on before the one that
     * followed it at the tap that did see it: that one's `before`, and then each `next`.
     */
    uint64_t before, next;
    uint8_t count;
    struct inspect_observation at[];
};

struct inspect_matcher {
    struct inspect_taps *taps;
    const struct inspect_merge_handlers *handlers;
    struct inspect_decoder *decoder;
    struct util_table index; /* the latest packet with each key */
    uint8_t *ring;
    size_t stride;
    unsigned observations;      /* that a packet has room for */
    uint64_t newest, handed_on; /* serial numbers, from 1 */
    size_t held_bytes;
    uint64_t frames;                  /* handed on */
    const struct held_frame *current; /* that is being decoded */
    uint32_t current_packet;
};

/* NULL once it has been overwritten. */
static struct packet *packet_at(const struct inspect_matcher *matcher, uint64_t serial)
{
    if (!serial || matcher->newest - serial >= RING)
        return NULL;
    return (struct packet *)(matcher->ring + serial % RING * matcher->stride);
}

static uint64_t serial_of(const struct inspect_matcher *matcher, const struct packet *packet)
{
    uint64_t slot = (size_t)((const uint8_t *)packet - matcher->ring) / matcher->stride;

    return matcher->newest - (matcher->newest - slot) % RING;
}

static struct inspect_observation *observation_at(struct packet *packet, uint8_t tap)
{
    for (unsigned i = 0; i < packet->count; i++)
        if (packet->at[i].tap == tap)
            return &packet->at[i];
    return NULL;
}

static void describe(const struct inspect_matcher *matcher, const struct packet *packet,
                     struct inspect_transit *transit)
{
    transit->route = packet->route;
    transit->count = 0;
    memset(transit->passed, 0, sizeof(transit->passed));
    transit->next_tap = INSPECT_NO_TAP;
    transit->coverage = INSPECT_COVERED;
    for (unsigned i = 0; i < packet->count; i++)
        if (!i || !packet->identity.is_tcp_data || packet->at[i].bytes == packet->identity.length)
            transit->at[transit->count++] = packet->at[i];
    if (packet->route)
        inspect_route_judge(matcher->taps, packet->route, transit);
}

static void on_event(void *context, const struct inspect_event *event)
{
    struct inspect_matcher *matcher = context;
    const struct inspect_merge_handlers *handlers = matcher->handlers;
    const struct held_frame *frame = matcher->current;

    /* TCP can give up an earlier frame at any time. */
    if (!frame || event->number != frame->record.number || event->sample) {
        handlers->event(handlers->context, event, NULL);
        return;
    }
    if (matcher->current_packet == frame->count)
        return;

    const struct packet *packet = packet_at(matcher, frame->first + matcher->current_packet);
    struct inspect_event aligned = *event;
    struct inspect_transit transit;

    /* The batch's other packets came from another tap. */
    if (event->packet && (uint16_t)event->packet->index != packet->identity.index)
        return;
    matcher->current_packet += event->packet != NULL;
    describe(matcher, packet, &transit);
    aligned.time = frame->record.time;
    handlers->event(handlers->context, &aligned, &transit);
}

/* NOLINTNEXTLINE(misc-no-recursion): `depth` bounds it */
static void hand_on(struct inspect_matcher *matcher, struct held_frame *frame, unsigned depth)
{
    for (uint32_t i = 0; i < frame->count; i++)
        packet_at(matcher, frame->first + i)->frame = NULL;
    for (uint32_t i = 0; i < frame->count && depth < DEPTH_MAX; i++) {
        struct packet *late = packet_at(matcher, packet_at(matcher, frame->first + i)->before);

        for (; late; late = packet_at(matcher, late->next)) {
            if (!late->frame)
                continue;
            late->frame->record.time = UTIL_MIN(late->frame->record.time, frame->record.time);
            hand_on(matcher, late->frame, depth + 1);
        }
    }
    frame->record.number |= ++matcher->frames << 32;
    matcher->current = frame;
    matcher->current_packet = 0;
    inspect_decode(matcher->decoder, &frame->record);
    matcher->current = NULL;
    matcher->held_bytes -= frame->record.captured;
    free(frame);
}

static void hand_on_oldest(struct inspect_matcher *matcher)
{
    struct packet *packet = packet_at(matcher, ++matcher->handed_on);

    if (packet->frame)
        hand_on(matcher, packet->frame, 0);
}

static struct held_frame *hold(struct inspect_matcher *matcher, const struct inspect_record *record,
                               uint64_t number, uint64_t time)
{
    struct held_frame *frame = util_resize(NULL, sizeof(*frame) + record->captured, 1);

    *frame = (struct held_frame){.record = *record};
    frame->record.bytes = memcpy(frame->bytes, record->bytes, record->captured);
    frame->record.source = NULL; /* which may be closed by then */
    frame->record.interface_name = NULL;
    frame->record.number = number;
    frame->record.time = time;
    matcher->held_bytes += record->captured;
    return frame;
}

/* A tap may have more of the packet, or have it without a mirror's changes, or on its own. */
static void take_better_copy(struct inspect_matcher *matcher, struct packet *packet,
                             const struct inspect_identity *copy,
                             const struct inspect_record *record)
{
    const struct inspect_identity *held = &packet->identity;
    struct held_frame *old = packet->frame;

    if (!old || held->in_batch || copy->in_batch || held->check == VERBENA_CHECK_GOOD)
        return;
    if (copy->is_tcp_data ? copy->sequence != held->sequence || copy->length != held->length ||
                                copy->captured <= held->captured
                          : copy->check != VERBENA_CHECK_GOOD && copy->length >= held->length &&
                                (copy->length > held->length || copy->captured <= held->captured))
        return;
    packet->frame = hold(matcher, record, old->record.number, old->record.time);
    packet->frame->first = old->first;
    packet->frame->count = 1;
    packet->identity = *copy;
    matcher->held_bytes -= old->record.captured;
    free(old);
}

static void add_observation(struct inspect_matcher *matcher, struct packet *packet,
                            const struct inspect_observation *observation)
{
    if (packet->count == matcher->observations)
        return;
    packet->at[packet->count++] = *observation;
    if (!packet->route)
        return;
    inspect_route_see(packet->route, packet->at, packet->count);

    struct inspect_route_tap *tap = inspect_route_find(packet->route, observation->tap);
    uint64_t serial = serial_of(matcher, packet);
    struct packet *last = packet_at(matcher, tap->last_unmatched);

    if (packet->count == 1) {
        if (last)
            last->next = serial;
        if (!last || !packet_at(matcher, tap->first_unmatched))
            tap->first_unmatched = serial;
        tap->last_unmatched = serial;
        return;
    }
    /* Those that came in before this packet did are in order as they are. */
    while (tap->first_unmatched < serial && (last = packet_at(matcher, tap->first_unmatched)))
        tap->first_unmatched = last->next;
    if (tap->first_unmatched > serial && !packet->before)
        packet->before = tap->first_unmatched;
    tap->first_unmatched = tap->last_unmatched = 0;
}

static uint64_t distance(uint64_t a, uint64_t b)
{
    return a > b ? a - b : b - a;
}

/* A resend may equal its original, so of several candidates, the usual delay picks one. */
static struct packet *find_packet(const struct inspect_matcher *matcher,
                                  const struct inspect_identity *identity,
                                  const struct inspect_observation *observation)
{
    struct packet *packet = util_table_get(&matcher->index, identity->key), *best = NULL;
    uint64_t least = DELAY_MAX;

    for (unsigned i = 0; packet && i < CANDIDATES_MAX;
         i++, packet = packet_at(matcher, packet->earlier)) {
        if (observation_at(packet, observation->tap) ||
            inspect_identities_differ(matcher->taps, &packet->identity, identity))
            continue;

        const struct inspect_route_tap *here = inspect_route_find(packet->route, observation->tap);
        const struct inspect_route_tap *there =
            inspect_route_find(packet->route, packet->at[0].tap);
        int64_t delay = here && there ? UTIL_MAX(here->lag - there->lag, 0) : 0;
        uint64_t off = distance(observation->time, packet->at[0].time + (uint64_t)delay);

        if (off < least) {
            least = off;
            best = packet;
        }
    }
    return best;
}

/* A mirror's second copy adds only its mark. */
static bool take_as_double(const struct inspect_matcher *matcher,
                           const struct inspect_identity *identity,
                           const struct inspect_observation *observation)
{
    struct packet *packet = util_table_get(&matcher->index, identity->key);

    for (unsigned i = 0; packet && i < CANDIDATES_MAX;
         i++, packet = packet_at(matcher, packet->earlier)) {
        struct inspect_observation *own = observation_at(packet, observation->tap);

        if (!own || own->doubled ||
            distance(own->time, observation->time) > INSPECT_DOUBLING_TIME ||
            inspect_identities_differ(matcher->taps, &packet->identity, identity))
            continue;
        own->doubled = true;
        own->traffic_class |= (observation->traffic_class & 3) == 3 ? 3 : 0;
        return true;
    }
    return false;
}

/* Credits each held segment with the bytes that it shares with this one. Returns their sum. */
static uint32_t match_bytes(struct inspect_matcher *matcher,
                            const struct inspect_identity *identity,
                            const struct inspect_record *record,
                            struct inspect_observation observation)
{
    uint32_t start = identity->sequence, found = 0;
    uint32_t blocks =
        (((start & ((1U << BLOCK_SHIFT) - 1)) + identity->length - 1) >> BLOCK_SHIFT) + 2;

    while (blocks-- && found < identity->length) {
        uint32_t block = (start + ((blocks - 1) << BLOCK_SHIFT)) >> BLOCK_SHIFT;
        struct packet *packet = util_table_get(&matcher->index, util_mix(~identity->flow, block));

        for (unsigned i = 0; packet && i < SEGMENTS_SEARCHED && found < identity->length;
             i++, packet = packet_at(matcher, packet->earlier)) {
            const struct inspect_identity *other = &packet->identity;
            int64_t offset = (int32_t)(other->sequence - start);
            int64_t bytes =
                UTIL_MIN(offset + other->length, (int64_t)identity->length) - UTIL_MAX(offset, 0);

            if (bytes <= 0 || distance(observation.time, packet->at[0].time) > DELAY_MAX)
                continue;

            struct inspect_observation *own = observation_at(packet, observation.tap);

            if ((own && own->bytes + bytes > other->length) ||
                (!offset && other->length == identity->length &&
                 inspect_identities_differ(matcher->taps, other, identity)))
                continue;
            found += observation.bytes = (uint32_t)bytes;
            if (own)
                own->bytes += observation.bytes;
            else
                add_observation(matcher, packet, &observation);
            take_better_copy(matcher, packet, identity, record);
        }
    }
    return found;
}

/*
 * The clocks' error can put a resend at one tap just before the same resend at another, where it
 * was taken for the original.
 */
static void take_over_observations(struct inspect_matcher *matcher, struct packet *packet)
{
    const struct inspect_tap *taps = matcher->taps->taps;
    struct packet *earlier = packet_at(matcher, packet->earlier);
    const struct inspect_observation *now = &packet->at[0];
    const struct inspect_observation *then = earlier ? observation_at(earlier, now->tap) : NULL;

    if (!then || !earlier->frame ||
        inspect_identities_differ(matcher->taps, &earlier->identity, &packet->identity))
        return;

    uint64_t original = then->time;

    for (unsigned i = earlier->count; --i;) {
        struct inspect_observation *other = &earlier->at[i];

        if (taps[other->tap].clock == taps[now->tap].clock ||
            distance(now->time, other->time) >= distance(other->time, original) / 4)
            continue;
        packet->at[packet->count++] = *other;
        *other = earlier->at[--earlier->count];
    }
}

static void add_packet(struct inspect_matcher *matcher, const struct inspect_event *event,
                       const struct inspect_identity *identity, struct held_frame *frame,
                       const struct inspect_observation *observation)
{
    uint64_t serial = ++matcher->newest;
    struct packet *packet = packet_at(matcher, serial);

    if (packet->index_key && util_table_get(&matcher->index, packet->index_key) == packet)
        util_table_remove(&matcher->index, packet->index_key);
    *packet = (struct packet){.identity = *identity, .frame = frame};
    if (!frame->count++)
        frame->first = serial;
    if (identity->flow) {
        packet->index_key = identity->is_tcp_data
                                ? util_mix(~identity->flow, identity->sequence >> BLOCK_SHIFT)
                                : identity->key;

        const struct packet *earlier = util_table_get(&matcher->index, packet->index_key);

        packet->earlier = earlier ? serial_of(matcher, earlier) : 0;
        packet->route = inspect_route_of(matcher->taps, event, identity->flow);
        util_put(&matcher->index, packet->index_key, packet);
    }
    add_observation(matcher, packet, observation);
    if (!identity->is_tcp_data)
        take_over_observations(matcher, packet);
}

void inspect_matcher_see(struct inspect_matcher *matcher, struct inspect_tap_frame *frame,
                         uint8_t tap, uint32_t number, uint64_t time)
{
    const struct verbena_frame *wire = &frame->frame;
    const struct inspect_record *record = frame->event.record;
    struct inspect_observation observation = {
        .time = time,
        .frame = number,
        .tap = tap,
        .traffic_class = wire->route.traffic_class,
        .hop_limit = wire->route.hop_limit,
        .priority = wire->layers & VERBENA_LAYER_VLAN ? wire->priority : INSPECT_UNTAGGED,
    };
    struct inspect_identity identity;
    struct held_frame *held = NULL;
    bool doubles = matcher->taps->doubling.count && wire->protocol != VERBENA_PROTOCOL_TCP &&
                   util_table_get(&matcher->taps->doubling,
                                  inspect_doubling_key(tap, inspect_short_hosts(&frame->event)));

    while (inspect_tap_frame_next(frame, &identity)) {
        struct packet *known = NULL;

        observation.icrc = identity.check;
        observation.bytes = identity.length;
        if (identity.is_tcp_data) {
            if (match_bytes(matcher, &identity, record, observation) >= identity.length)
                continue;
        } else if (doubles && identity.flow && take_as_double(matcher, &identity, &observation)) {
            continue;
        } else if (identity.flow && (known = find_packet(matcher, &identity, &observation))) {
            add_observation(matcher, known, &observation);
            take_better_copy(matcher, known, &identity, record);
            continue;
        }
        if (!held)
            held = hold(matcher, record, number, time);
        add_packet(matcher, &frame->event, &identity, held, &observation);
    }
    while (matcher->newest - matcher->handed_on > HELD_MAX || matcher->held_bytes > HELD_BYTES_MAX)
        hand_on_oldest(matcher);
}

struct inspect_matcher *inspect_matcher_new(struct inspect_taps *taps,
                                            const struct inspect_merge_handlers *handlers)
{
    struct inspect_matcher *matcher = util_allocate(sizeof(*matcher));

    matcher->taps = taps;
    matcher->handlers = handlers;
    matcher->decoder = inspect_decoder_new(on_event, matcher);
    inspect_decoder_set_roce_port(matcher->decoder, taps->roce_port);
    matcher->observations = UTIL_MIN(taps->count, INSPECT_OBSERVATIONS_MAX);
    matcher->stride =
        sizeof(struct packet) + matcher->observations * sizeof(struct inspect_observation);
    matcher->ring = util_allocate(RING * matcher->stride);
    return matcher;
}

void inspect_matcher_finish(struct inspect_matcher *matcher)
{
    while (matcher->handed_on < matcher->newest)
        hand_on_oldest(matcher);
    inspect_decoder_finish(matcher->decoder);
    util_table_clear(&matcher->index);
    free(matcher->ring);
    free(matcher);
}
