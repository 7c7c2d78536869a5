#include "inspect/decode/tcp.h"

#include "common/util/clock.h"
#include "inspect/decode/framer.h"
#include "inspect/decode/upper.h"

enum {
    IWARP_MAX = 65536,
    OTHERS_MAX = 4096,
    HELD_BYTES_MAX = 16 << 20,
    HELD_SEGMENTS_MAX = 4096,
    SEARCHING_BYTES_MAX = 8 << 20,
    UNFINISHED_BYTES_MAX = 32 << 20,
    /* A stream that has shown no FPDU in this many bytes is left alone. */
    SEARCH_LIMIT = 256 << 10,
    /* Further than any window: the port pair is being used again. */
    DISTANCE_MAX = 1 << 30,
};

/* Longer than a retransmission takes, for a capture that has no ACKs to go by. */
#define HOLE_TIME_MAX (5 * UTIL_SECOND)

/* A frame that came before its turn. */
struct held {
    struct util_list in_stream;
    uint32_t sequence;
    struct inspect_record record;
    uint64_t time;
    uint8_t bytes[];
};

struct direction {
    struct inspect_framer framer;
    struct connection *connection;
    bool started;
    bool has_syn;
    bool ignored;
    bool is_client;
    uint32_t syn;
    uint64_t syn_time, syn_frame; /* of the first */
    uint32_t next;                /* the sequence number that the framer needs */
    uint32_t searched;
    uint64_t skipped;

    struct util_list held; /* by sequence number */
    uint32_t held_count;
    uint64_t hole_frame, hole_time;
    uint32_t complaints; /* ACKs that have asked for the hole */
    uint32_t acked;      /* the peer's last ACK, if `overtaken` */
    bool overtaken;      /* the peer has acknowledged past `next` */

    struct util_list unfinished; /* in the streams' list, if `charged` */
    size_t charged;

    const struct inspect_event *event; /* the frame that is being fed */
};

struct connection {
    struct inspect_cached cached;
    struct inspect_streams *streams;
    struct direction directions[2];
    struct inspect_session session;
    bool is_iwarp;
    bool listed_as_iwarp;
    uint8_t greetings; /* bit i: direction i has sent its Request or Reply */
    bool wants_crc;
};

static int32_t distance(uint32_t a, uint32_t b)
{
    return (int32_t)(a - b);
}

static struct direction *opposite(struct direction *direction)
{
    struct direction *both = direction->connection->directions;

    return direction == both ? both + 1 : both;
}

static void see_greeting(struct direction *direction, const struct verbena_mpa *mpa)
{
    struct connection *connection = direction->connection;
    struct direction *other = opposite(direction);

    direction->is_client = !mpa->reply;
    other->is_client = mpa->reply;
    other->framer.markers = mpa->markers ? INSPECT_ON : INSPECT_OFF;
    connection->greetings |= 1 << (direction - connection->directions);
    connection->wants_crc |= mpa->crc;
    if (connection->wants_crc || connection->greetings == 3)
        direction->framer.crc = other->framer.crc =
            connection->wants_crc ? INSPECT_ON : INSPECT_OFF;
    if (!mpa->reply)
        inspect_session_start(&connection->session, direction->event->frame->route.destination_port,
                              mpa->private_data, mpa->private_length);
}

static bool starts_a_send(const struct verbena_ddp *segment)
{
    return !segment->tagged && segment->opcode >= VERBENA_RDMAP_SEND &&
           segment->opcode <= VERBENA_RDMAP_SEND_SE_INV && !segment->offset && segment->payload;
}

static void found(struct inspect_framer *framer, const struct inspect_framed *framed)
{
    struct direction *direction = UTIL_CONTAINER(framer, struct direction, framer);
    struct connection *connection = direction->connection;
    struct inspect_event event = *direction->event;
    const struct verbena_ddp *segment = framed->segment;
    struct inspect_upper upper;

    connection->is_iwarp = framer->is_iwarp = opposite(direction)->framer.is_iwarp = true;
    opposite(direction)->ignored = false;
    event.type = framed->mpa ? INSPECT_MPA : INSPECT_SEGMENT;
    event.number = framed->stamp.number;
    event.time = framed->stamp.time;
    event.length = framed->stamp.length;
    event.mpa = framed->mpa;
    event.fpdu = framed->fpdu;
    event.segment = segment;
    event.status = framed->status;
    if (framed->mpa) {
        event.syn_frame = direction->has_syn ? direction->syn_frame : 0;
        event.syn_time = direction->syn_time;
        see_greeting(direction, framed->mpa);
    } else if (starts_a_send(segment)) {
        struct inspect_message message = {segment->payload, segment->payload_captured,
                                          segment->payload_length, segment->last,
                                          direction->is_client};

        if (inspect_session_decode(&connection->session, &message, &upper))
            event.upper = &upper;
    }
    connection->streams->handler(connection->streams->context, &event);
}

/* Gives the framer what is new in a segment that starts at or before `next`. */
static void feed(struct direction *direction, const struct inspect_event *event,
                 const struct verbena_frame *frame, uint32_t sequence)
{
    struct inspect_stamp stamp = {event->number, event->time, event->length};
    uint32_t old = direction->next - sequence;

    if (old >= frame->length)
        return;

    uint32_t old_captured = UTIL_MIN(old, frame->captured);

    direction->event = event;
    direction->next = sequence + frame->length;
    inspect_framer_feed(&direction->framer, frame->payload + old_captured,
                        frame->captured - old_captured, frame->length - old, &stamp);
}

static struct held *first_held(struct direction *direction)
{
    return util_list_owner(&direction->held, direction->held.next,
                           offsetof(struct held, in_stream));
}

/*
 * Feeds the first held frame. It counts as part of `filler`, the frame that closed the hole before
 * it; without one, the hole is stepped over and the frame stands for itself.
 */
static void release(struct direction *direction, const struct inspect_event *filler)
{
    struct held *held = first_held(direction);
    const struct inspect_record *record = &held->record;
    struct verbena_frame frame;
    struct wire_extra extra;

    wire_frame_parse(&frame, &extra, 0, record->link, record->bytes, record->captured,
                     record->length);
    if (!extra.tap.direction)
        extra.tap.direction = record->direction;

    struct inspect_event own = {.number = record->number,
                                .time = held->time,
                                .length = record->length,
                                .record = record,
                                .frame = &frame,
                                .tap = &extra.tap,
                                .extra = &extra,
                                .interface = record->interface,
                                .interface_name = record->interface_name,
                                .source = frame.route.source,
                                .destination = frame.route.destination};
    int32_t hole = distance(held->sequence, direction->next);

    own.hosts = inspect_hosts_key(&own.source, &own.destination);
    if (hole > 0) {
        direction->event = &own;
        direction->skipped += (uint32_t)hole;
        direction->next = held->sequence;
        inspect_framer_feed(&direction->framer, frame.payload, 0, (uint32_t)hole,
                            &(struct inspect_stamp){own.number, own.time, own.length});
    }
    feed(direction, filler ? filler : &own, &frame, held->sequence);
    if (hole > 0 && direction->connection->is_iwarp) {
        struct inspect_streams *streams = direction->connection->streams;

        own.type = INSPECT_TCP;
        own.tcp = &(struct inspect_tcp_news){.missed = (uint32_t)hole};
        streams->handler(streams->context, &own);
    }
    direction->connection->streams->held_bytes -= sizeof(*held) + record->captured;
    direction->held_count--;
    util_list_remove(&held->in_stream);
    free(held);
}

/* Feeds the held frames whose turn has come. */
static void catch_up(struct direction *direction, const struct inspect_event *filler)
{
    struct held *held;

    while ((held = first_held(direction)) && distance(held->sequence, direction->next) <= 0)
        release(direction, filler);
    direction->complaints = 0;
    if (held) {
        direction->hole_frame = held->record.number;
        direction->hole_time = held->time;
    }
}

static void give_up_hole(struct direction *direction)
{
    release(direction, NULL);
    catch_up(direction, NULL);
}

/* Returns false for a frame that is held already. */
static bool hold(struct direction *direction, const struct inspect_event *event, uint32_t sequence)
{
    const struct inspect_record *record = event->record;
    struct util_list *place = &direction->held;

    for (; place->prev != &direction->held; place = place->prev) {
        struct held *before = UTIL_CONTAINER(place->prev, struct held, in_stream);

        if (before->sequence == sequence && before->record.length >= record->length)
            return false;
        if (distance(before->sequence, sequence) <= 0)
            break;
    }

    struct held *held = util_resize(NULL, sizeof(*held) + record->captured, 1);

    *held = (struct held){.sequence = sequence, .record = *record, .time = event->time};
    held->record.bytes = memcpy(held->bytes, record->bytes, record->captured);
    util_list_append(place, &held->in_stream);
    if (!direction->held_count++) {
        direction->hole_frame = event->number;
        direction->hole_time = event->time;
        direction->complaints = 0;
    }
    direction->connection->streams->held_bytes += sizeof(*held) + record->captured;
    return true;
}

/* A hole that the receiver has acknowledged is the capture's, and will never be filled. */
static void review_holes(struct direction *direction, uint64_t now)
{
    const struct inspect_streams *streams = direction->connection->streams;
    const struct held *held;

    direction->overtaken &= distance(direction->acked, direction->next) > 0;
    while ((held = first_held(direction)) &&
           ((direction->overtaken && distance(direction->acked, held->sequence) >= 0) ||
            direction->held_count > HELD_SEGMENTS_MAX || streams->held_bytes > HELD_BYTES_MAX ||
            (int64_t)(now - direction->hole_time) > (int64_t)HOLE_TIME_MAX))
        give_up_hole(direction);
}

static void see_ack(struct direction *direction, uint32_t ack, bool bare)
{
    if (!direction->started)
        return;
    if (distance(ack, direction->next) > 0) {
        direction->acked = ack;
        direction->overtaken = true;
    } else if (bare && ack == direction->next && direction->held_count) {
        direction->complaints++;
    }
}

static void see_data(struct direction *direction, const struct inspect_event *event,
                     uint32_t sequence, struct inspect_tcp_news *news)
{
    const struct verbena_frame *frame = event->frame;

    if (distance(sequence, direction->next) > 0) {
        news->repeated = !hold(direction, event, sequence);
        return;
    }
    if (direction->next - sequence >= frame->length) {
        news->repeated = frame->length > 1; /* a keep-alive probe repeats one byte */
        return;
    }
    if (direction->held_count) {
        /* Swapped neighbours can put one ACK between the two, but not more. */
        news->after_loss = direction->complaints > (event->number - direction->hole_frame <= 3);
        news->reordered = !news->after_loss;
        news->hole_frame = direction->hole_frame;
    }
    feed(direction, event, frame, sequence);
    if (direction->held_count)
        catch_up(direction, event);
}

static void start_connection(struct connection *connection, struct inspect_streams *streams,
                             const struct verbena_route *route)
{
    *connection = (struct connection){
        .cached = connection->cached,
        .listed_as_iwarp = connection->listed_as_iwarp,
        .streams = streams,
        .session.port = UTIL_MIN(route->source_port, route->destination_port),
    };
    for (size_t i = 0; i < 2; i++) {
        connection->directions[i].connection = connection;
        connection->directions[i].framer.found = found;
        util_list_init(&connection->directions[i].held);
    }
}

static size_t searching_bytes(const struct connection *connection)
{
    if (connection->is_iwarp)
        return 0;
    return connection->directions[0].framer.capacity + connection->directions[1].framer.capacity;
}

/* Brings the count of what unfinished FPDUs hold up to date, and makes this one the newest. */
static void charge(struct direction *direction)
{
    struct inspect_streams *streams = direction->connection->streams;

    if (direction->charged)
        util_list_remove(&direction->unfinished);
    streams->unfinished_bytes -= direction->charged;
    direction->charged = inspect_framer_holds(&direction->framer);
    streams->unfinished_bytes += direction->charged;
    if (direction->charged)
        util_list_append(&streams->unfinished, &direction->unfinished);
}

static void bound_unfinished(struct inspect_streams *streams)
{
    while (streams->unfinished_bytes > UNFINISHED_BYTES_MAX) {
        struct direction *oldest =
            UTIL_CONTAINER(streams->unfinished.next, struct direction, unfinished);

        inspect_framer_shed(&oldest->framer);
        charge(oldest);
    }
}

static void end_connection(struct connection *connection)
{
    connection->streams->searching_bytes -= searching_bytes(connection);
    for (size_t i = 0; i < 2; i++)
        while (connection->directions[i].held_count)
            give_up_hole(&connection->directions[i]);
    for (size_t i = 0; i < 2; i++) {
        inspect_framer_clear(&connection->directions[i].framer);
        charge(&connection->directions[i]);
    }
}

static void trim(struct inspect_cache *cache, uint32_t limit)
{
    struct connection *connection;

    while ((connection = inspect_cache_evict(cache, limit))) {
        end_connection(connection);
        free(connection);
    }
}

static struct direction *find_direction(struct inspect_streams *streams,
                                        const struct inspect_event *event)
{
    const struct verbena_route *route = &event->frame->route;
    uint64_t forward =
        util_mix(event->hosts, (uint32_t)route->source_port << 16 | route->destination_port);
    uint64_t backward = util_mix(inspect_hosts_key(&event->destination, &event->source),
                                 (uint32_t)route->destination_port << 16 | route->source_port);
    uint64_t key = UTIL_MIN(forward, backward);
    struct connection *connection = inspect_cache_get(&streams->iwarp, key);

    if (!connection && !(connection = inspect_cache_get(&streams->others, key))) {
        trim(&streams->others, OTHERS_MAX - 1);
        connection = inspect_cache_add(&streams->others, key, sizeof(*connection));
        start_connection(connection, streams, route);
    }
    return &connection->directions[forward != key];
}

static void promote(struct inspect_streams *streams, struct connection *connection)
{
    trim(&streams->iwarp, IWARP_MAX - 1);
    util_table_remove(&streams->others.table, connection->cached.key);
    util_list_remove(&connection->cached.by_age);
    util_put(&streams->iwarp.table, connection->cached.key, connection);
    util_list_append(&streams->iwarp.by_age, &connection->cached.by_age);
    connection->listed_as_iwarp = true;
}

/* Notes where the direction starts, beginning anew if the ports are being used again. */
static void synchronise(struct direction *direction, const struct inspect_event *event)
{
    const struct verbena_frame *frame = event->frame;
    struct connection *connection = direction->connection;
    bool syn = frame->tcp.flags & VERBENA_TCP_SYN;
    uint32_t first = frame->tcp.sequence + syn;
    int64_t jump = distance(first, direction->next);

    if (direction->started &&
        (syn ? jump > 0 || jump < -VERBENA_MPA_FRAME_MAX ||
                   (direction->has_syn && direction->syn != first)
             : frame->length && (jump > DISTANCE_MAX || jump < -DISTANCE_MAX))) {
        end_connection(connection);
        start_connection(connection, connection->streams, &frame->route);
    }
    if (!direction->started && (syn || frame->length)) {
        direction->started = true;
        direction->has_syn = syn;
        direction->syn_time = event->time;
        direction->syn_frame = event->number;
        direction->syn = direction->next = first;
        if (syn)
            direction->framer.state = INSPECT_GREETING;
    }
}

/* Most TCP is not iWARP. MPA may still start later, after a dialogue of the application's own. */
static bool worth_following(struct direction *direction, const struct verbena_frame *frame)
{
    const struct connection *connection = direction->connection;

    if (direction->ignored && inspect_framer_is_greeting(frame->payload, frame->captured)) {
        direction->ignored = false;
        direction->searched = 0;
        direction->next = frame->tcp.sequence;
    }
    if (direction->ignored) {
        direction->next = frame->tcp.sequence + frame->length;
        return false;
    }
    direction->searched += UTIL_MIN(frame->length, SEARCH_LIMIT) * !connection->is_iwarp;
    return true;
}

static void stop_following(struct direction *direction)
{
    while (direction->held_count)
        give_up_hole(direction);
    if (direction->connection->is_iwarp)
        return;
    inspect_framer_clear(&direction->framer);
    direction->framer.state = INSPECT_SEARCHING;
    direction->ignored = true;
    direction->has_syn = false;
}

static bool is_hopeless(const struct direction *direction)
{
    /* A stream that was seen from its start, and did not start with MPA. */
    if (direction->has_syn && !direction->skipped && direction->framer.state == INSPECT_SEARCHING)
        return true;
    return direction->searched > SEARCH_LIMIT ||
           direction->connection->streams->searching_bytes > SEARCHING_BYTES_MAX;
}

void inspect_streams_see(struct inspect_streams *streams, const struct inspect_event *event)
{
    const struct verbena_frame *frame = event->frame;
    struct direction *direction = find_direction(streams, event);
    struct connection *connection = direction->connection;
    struct inspect_tcp_news news = {0};

    synchronise(direction, event);

    size_t before = searching_bytes(connection);

    if (frame->tcp.flags & VERBENA_TCP_ACK)
        see_ack(opposite(direction), frame->tcp.acknowledgment, !frame->length);
    review_holes(opposite(direction), event->time);
    if (frame->length && !(frame->tcp.flags & VERBENA_TCP_RST) && worth_following(direction, frame))
        see_data(direction, event, frame->tcp.sequence + !!(frame->tcp.flags & VERBENA_TCP_SYN),
                 &news);
    review_holes(direction, event->time);
    if (!connection->is_iwarp && !direction->ignored && is_hopeless(direction))
        stop_following(direction);
    streams->searching_bytes += searching_bytes(connection) - before;
    if (!connection->is_iwarp)
        return;
    if (!connection->listed_as_iwarp)
        promote(streams, connection);
    charge(opposite(direction));
    charge(direction);
    bound_unfinished(streams);

    struct inspect_event segment = *event;

    segment.type = INSPECT_TCP;
    segment.tcp = &news;
    streams->handler(streams->context, &segment);
}

void inspect_streams_init(struct inspect_streams *streams, inspect_event_handler *handler,
                          void *context)
{
    *streams = (struct inspect_streams){.handler = handler, .context = context};
    util_list_init(&streams->unfinished);
    inspect_cache_init(&streams->iwarp);
    inspect_cache_init(&streams->others);
}

void inspect_streams_finish(struct inspect_streams *streams)
{
    trim(&streams->iwarp, 0);
    trim(&streams->others, 0);
    util_table_clear(&streams->iwarp.table);
    util_table_clear(&streams->others.table);
}
