/* uses: cm broker_router */
/*
 * The InfiniBand CM from the broker's router to the program's events. The input is a list of steps:
 * a peer's messages, the program's calls, and the passing of time. The broker's client and the
 * sender of packets are replaced, so nothing reaches a network.
 */
#include <stdlib.h>

#include "common/util/sys.h"
#include "device/broker/client.h"
#include "device/broker/daemon/router.h"
#include "device/cm/cm.h"
#include "device/cm/kinds.h"
#include "device/engine/engine.h"
#include "device/roce/roce.h"

enum {
    PREFIX = 7,
    IDS = 8,
    MAD_AT = VERBENA_BTH_SIZE + BROKER_DETH_SIZE
};

static const struct broker_lease lease = {.prefix = PREFIX};
static struct broker_receiver *receiver;
static struct broker_router router;
static struct cm cm;
static struct cm_channel channel;
static struct cm_id *ids[IDS];
static struct verbena_cm last_sent;
static uint64_t now = 1;
static int holds;

static const uint8_t *input;
static size_t left;

int broker_hold(struct broker_client *client, bool needs_udp, const struct broker_lease **given)
{
    *given = &lease;
    holds++;
    return 0;
}

void broker_release(struct broker_client *client)
{
    if (--holds < 0)
        abort();
}

bool broker_is_held(const struct broker_client *client)
{
    return holds > 0;
}

void broker_set_receiver(struct broker_client *client, struct broker_receiver *given)
{
    receiver = given;
}

static void note(struct broker_message message)
{
    if (!broker_router_note(&router, PREFIX, &message))
        abort();
}

int broker_mark_bound(struct broker_client *client, uint64_t service_id)
{
    return -ENOSYS;
}

int broker_listen(struct broker_client *client, uint32_t key, const struct broker_service *service)
{
    note((struct broker_message){.type = BROKER_LISTEN, .key = key, .service = *service});
    return 0;
}

void broker_unlisten(struct broker_client *client, uint32_t key)
{
    note((struct broker_message){.type = BROKER_UNLISTEN, .key = key});
}

void broker_send_on_exit(struct broker_client *client, uint32_t key,
                         const struct broker_packet *packet)
{
    note((struct broker_message){.type = BROKER_ON_EXIT, .key = key, .packet = *packet});
}

void broker_cancel_on_exit(struct broker_client *client, uint32_t key)
{
    note((struct broker_message){.type = BROKER_CANCEL, .key = key});
}

void broker_route(struct broker_client *client, const struct broker_packet *packet)
{
    abort();
}

void broker_on_tap(struct broker_client *client, void (*arrived)(int fd))
{
}

bool broker_prefix_is_vacant(struct broker_client *client, const struct in6_addr *address,
                             uint8_t prefix)
{
    return false;
}

int roce_send_mad(struct verbs_device *device, const struct verbena_route *path, const void *mad,
                  size_t length)
{
    if (verbena_cm_parse(&last_sent, mad, length))
        abort();
    return 0;
}

static void deliver(uint8_t prefix, const struct broker_packet *packet)
{
    if (receiver)
        receiver->packet(receiver, packet);
}

static void transmit(const struct broker_packet *packet)
{
    struct broker_packet copy = *packet;

    if (!broker_packet_verify(&copy))
        abort();
}

static uint64_t simulated_clock(void)
{
    return now;
}

static uint8_t take(void)
{
    return left ? (left--, *input++) : 0;
}

static struct in6_addr loopback(void)
{
    struct in6_addr any = cm_ipv4_wildcard();

    return cm_loopback_like(&any);
}

/* A message that is right in the ways that are hard to guess, and then spoilt by the input. */
static void receive(const struct cm_id *id)
{
    struct broker_packet packet = {.route = {loopback(), loopback()}};
    uint8_t header[VERBENA_CM_IP_SIZE];
    struct verbena_cm message = {
        .mad.attribute = VERBENA_CM_REQ + take() % (VERBENA_CM_SIDR_REP - VERBENA_CM_REQ + 1),
        .local_id = take() % 4,
        .remote_id = take() % 4 ? last_sent.local_id : 0,
        .service_id = id ? verbena_cm_service_id(id->space, id->local.port) : 0,
        .path_mtu = IBV_MTU_1024,
        .private_data = header,
        .private_length = verbena_cm_ip_build(
            header, &(struct verbena_cm_ip){.source = loopback(), .destination = loopback()}),
    };

    if (message.mad.attribute == VERBENA_CM_SIDR_REP)
        message.local_id = message.remote_id;
    broker_packet_build(&packet, &message);
    for (unsigned changes = take() % 16; changes; changes--) {
        size_t at = take();

        packet.bytes[changes == 15 ? at : MAD_AT + at] = take();
    }
    broker_packet_verify(&packet);
    if (!broker_router_route(&router, &packet))
        broker_router_refuse(&router, &packet);
}

static void open_id(struct cm_id **id, const struct cm_parameters *offer)
{
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    const struct sockaddr *here = (const struct sockaddr *)&address;
    uint8_t choice = take();

    if (cm_create(&channel, 1, choice & 1 ? CM_SPACE_UDP : CM_SPACE_TCP, 0, id))
        abort();
    if (choice & 2 && !cm_bind(*id, here))
        cm_listen(*id, 2);
    else if (!cm_resolve_address(*id, here, here, 0) && !cm_resolve_route(*id))
        cm_connect(*id, offer);
}

static void read_event(struct cm_id **free_slot)
{
    struct cm_event event;

    if (cm_channel_read(&channel, &event) && event.type == CM_EVENT_CONNECT_REQUEST)
        *free_slot = cm_find(&cm, event.handle);
}

static void call(struct cm_id **id, uint8_t choice, const struct cm_parameters *offer)
{
    struct ibv_qp_attr attr = {.qp_state = take() % 4};
    int mask;

    switch (choice % 8) {
    case 0:
        cm_accept(*id, 1, offer);
        break;
    case 1:
        cm_reject(*id, offer, 0);
        break;
    case 2:
        cm_confirm(*id);
        break;
    case 3:
        cm_notify(*id, IBV_EVENT_COMM_EST);
        break;
    case 4:
        cm_disconnect(*id);
        break;
    case 5:
        cm_connect(*id, offer);
        break;
    case 6:
        cm_qp_attributes(*id, &attr, &mask);
        break;
    default:
        cm_destroy(*id);
        *id = NULL;
    }
}

static void pass(uint64_t time)
{
    now += time;
    engine_now(cm.engine);
    engine_timers_run(cm.engine);
    broker_router_run(&router, now);
}

static void step(void)
{
    uint8_t choice = take();
    struct cm_id **id = &ids[take() % IDS];
    struct cm_parameters offer = {.private_length = choice & 0x80 ? take() : 0};

    if (choice % 4 == 0)
        receive(*id);
    else if (choice % 4 == 1)
        pass(take() * 100 * UTIL_MS);
    else if (*id)
        call(id, choice / 4, &offer);
    else if (choice % 4 == 2)
        open_id(id, &offer);
    else
        read_event(id);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    router = (struct broker_router){.deliver = deliver, .transmit = transmit};
    broker_router_init(&router);
    router.claims[PREFIX].present = true;
    if (!verbs_devices) {
        static struct engine engine;
        static const struct verbs_transport none;

        engine_init(&engine, simulated_clock);
        verbs_add_device(&(struct verbs_setup){.engine = &engine, .transport = &none});
        cm_init(&cm, &cm_ib_handshake, true);
    }
    engine_enter(cm.engine);
    if (cm_channel_open(&cm, &channel, SOCK_CLOEXEC))
        abort();
    for (input = data, left = size; left;)
        step();

    int fd = channel.fd;
    cm_channel_close(&channel);
    util_close(&fd);
    memset(ids, 0, sizeof(ids));
    pass(100 * UTIL_SECOND);
    /* Nothing outlives its id by more than the wait for a DREP. */
    if (holds || router.claims[PREFIX].exit_messages.count || router.claims[PREFIX].services.count)
        abort();
    broker_router_disconnect(&router, PREFIX);
    engine_leave(cm.engine);
    return 0;
}
