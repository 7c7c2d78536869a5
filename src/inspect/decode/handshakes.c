#include "inspect/decode/handshakes.h"

#include "common/util/clock.h"
#include "inspect/decode/upper.h"

#define REQUESTS_MAX 65536
#define LINKS_MAX 131072
/* The bytes of a MAD up to the end of the QP number, or of the starting PSN. */
#define REQ_NEEDED (VERBENA_MAD_HEADER_SIZE + 36)
#define REQ_PSN_NEEDED (VERBENA_MAD_HEADER_SIZE + 48)
#define REP_NEEDED (VERBENA_MAD_HEADER_SIZE + 24)

struct request {
    struct inspect_cached cached;
    struct inspect_handshake handshake;
    struct inspect_session session;
    uint64_t time;
    bool answered;
};

/* One direction of a connection. */
struct link {
    struct inspect_cached cached;
    uint64_t reverse; /* the other direction's key */
    uint32_t source_qp;
    bool from_client;
    struct inspect_session session;
};

void inspect_handshakes_init(struct inspect_handshakes *handshakes)
{
    inspect_cache_init(&handshakes->requests);
    inspect_cache_init(&handshakes->links);
}

static void empty(struct inspect_cache *cache)
{
    while (cache->table.count)
        free(inspect_cache_evict(cache, 0));
    util_table_clear(&cache->table);
}

void inspect_handshakes_finish(struct inspect_handshakes *handshakes)
{
    empty(&handshakes->requests);
    empty(&handshakes->links);
}

static void *find_or_add(struct inspect_cache *cache, uint64_t key, size_t size, uint32_t limit)
{
    void *entry = inspect_cache_get(cache, key);

    if (entry)
        return entry;
    free(inspect_cache_evict(cache, limit - 1));
    return inspect_cache_add(cache, key, size);
}

static void see_request(struct inspect_handshakes *handshakes, struct inspect_event *event)
{
    const struct verbena_cm *req = event->mad;
    struct request *request =
        find_or_add(&handshakes->requests, util_mix(event->hosts, req->local_id), sizeof(*request),
                    REQUESTS_MAX);
    bool has_psn = event->packet->ib.payload_captured >= REQ_PSN_NEEDED;
    size_t skip = event->ip ? VERBENA_CM_IP_SIZE : 0;

    /* A mirror's copy comes at once; the CM waits for milliseconds at least. */
    event->repeats_request =
        request->time && !request->answered && event->time > request->time + 10 * UTIL_MS;
    request->time = event->time;
    request->answered = false;
    request->handshake = (struct inspect_handshake){
        .active.qp = req->qp,
        .passive.first_psn = has_psn ? req->starting_psn : INSPECT_NO_PSN,
        .mtu = req->path_mtu >= 1 && req->path_mtu <= 5 ? 128 << req->path_mtu : 0,
        .port = verbena_cm_service_is_ip(req->service_id) ? (uint16_t)req->service_id : 0,
    };
    inspect_session_start(&request->session, request->handshake.port,
                          req->private_data ? req->private_data + skip : NULL,
                          req->private_length - skip);
}

static void add_link(struct inspect_handshakes *handshakes, uint64_t key, struct link value)
{
    struct link *link = find_or_add(&handshakes->links, key, sizeof(*link), LINKS_MAX);

    value.cached = link->cached;
    *link = value;
}

static bool see_reply(struct inspect_handshakes *handshakes, const struct inspect_event *event,
                      struct inspect_handshake *handshake)
{
    uint64_t forward = inspect_hosts_key(&event->destination, &event->source);
    struct request *request =
        inspect_cache_get(&handshakes->requests, util_mix(forward, event->mad->remote_id));

    if (!request || request->answered)
        return false;
    request->answered = true;
    *handshake = request->handshake;
    handshake->passive.qp = event->mad->qp;
    handshake->active.first_psn = event->mad->starting_psn; /* each side names the other's */

    uint64_t to_passive = util_mix(forward, handshake->passive.qp);
    uint64_t to_active = util_mix(event->hosts, handshake->active.qp);

    add_link(handshakes, to_passive,
             (struct link){.reverse = to_active,
                           .source_qp = handshake->active.qp,
                           .from_client = true,
                           .session = request->session});
    add_link(handshakes, to_active,
             (struct link){.reverse = to_passive,
                           .source_qp = handshake->passive.qp,
                           .session = request->session});
    return true;
}

bool inspect_handshakes_see(struct inspect_handshakes *handshakes, struct inspect_event *event,
                            struct inspect_handshake *handshake)
{
    uint32_t captured = event->packet->ib.payload_captured;

    if (event->mad->mad.attribute == VERBENA_CM_REQ && captured >= REQ_NEEDED)
        see_request(handshakes, event);
    return event->mad->mad.attribute == VERBENA_CM_REP && captured >= REP_NEEDED &&
           see_reply(handshakes, event, handshake);
}

void inspect_handshakes_label(struct inspect_handshakes *handshakes, struct inspect_event *event,
                              struct inspect_upper *upper)
{
    const struct verbena_ib *ib = &event->packet->ib;
    const struct verbena_opcode *opcode = &verbena_opcodes[ib->opcode];
    struct link *link =
        util_table_get(&handshakes->links.table, util_mix(event->hosts, ib->dest_qp));

    if (!link)
        return;
    event->has_source_qp = true;
    event->source_qp = link->source_qp;
    if (opcode->kind != VERBENA_KIND_SEND || !(opcode->flags & VERBENA_FIRST) || !ib->payload)
        return;

    /* The client's direction keeps the session for both. */
    struct link *client =
        link->from_client ? link : util_table_get(&handshakes->links.table, link->reverse);
    struct inspect_message message = {.bytes = ib->payload,
                                      .captured = ib->payload_captured,
                                      .length = ib->payload_length,
                                      .whole = opcode->flags & VERBENA_LAST,
                                      .from_client = link->from_client};

    if (client && inspect_session_decode(&client->session, &message, upper))
        event->upper = upper;
}
