#include "device/verbs/accommodation.h"

#include "common/util/text.h"
#include "device/verbs/notice.h"
#include "device/verbs/transport.h"

enum class {
    FORGIVES, /* the program, which adapters fail. --strict turns off these alone. */
    HIDES,    /* our own scheduling, or another way in which we are not an adapter */
    SERVES,   /* a peer that needs more than the protocol asks */
};

#define COUNTER(name) (offsetof(struct counters_set, name) / sizeof(uint64_t))

static const struct accommodation {
    const char *name;
    enum class class;
    unsigned counter;
    const char *outcome; /* for --explain; NULL if only healthy runs need it */
} table[] = {
    [VERBS_LATE_RECEIVE] = {"late-receive", FORGIVES, COUNTER(rnr_forgiven),
                            "the receive is waited for"},
    [VERBS_READ_DEPTH] = {"read-depth", FORGIVES, COUNTER(read_depth_forgiven), "they are served"},
    [VERBS_LID_ADDRESS] = {"lid-address", FORGIVES, COUNTER(mistakes_forgiven),
                           "it is taken for this host, or in a cluster for the port with that LID"},
    [VERBS_PATH_MTU] = {"path-mtu", FORGIVES, COUNTER(mistakes_forgiven),
                        "full packets reach this host only"},
    [VERBS_INLINE_READ] = {"inline-read", FORGIVES, COUNTER(mistakes_forgiven),
                           "the flag is ignored"},
    [VERBS_FLUSH_READ] = {"flush-read", FORGIVES, COUNTER(mistakes_forgiven),
                          "it goes out empty, as a flush"},
    [VERBS_READ_SCATTER] = {"read-scatter", FORGIVES, COUNTER(mistakes_forgiven),
                            "the data is scattered"},
    [VERBS_READ_SINK_ACCESS] = {"read-sink-access", FORGIVES, COUNTER(mistakes_forgiven),
                                "local write access is enough"},
    [VERBS_IOVA_OFFSET] = {"iova-offset", FORGIVES, COUNTER(mistakes_forgiven),
                           "the region is registered"},
    [VERBS_INACCESSIBLE_PAGES] = {"inaccessible-pages", FORGIVES, COUNTER(mistakes_forgiven),
                                  "only an access to those pages fails"},
    [VERBS_SWAPPED_KEY] = {"swapped-key", FORGIVES, COUNTER(mistakes_forgiven),
                           "it serves as the other"},

    [VERBS_STOPPED_PEER] = {"stopped-peer", HIDES, COUNTER(differences_hidden), "it is waited for"},
    [VERBS_STARVED_RECEIVER] = {"starved-receiver", HIDES, COUNTER(differences_hidden), NULL},
    [VERBS_SHORT_TIMEOUT] = {"short-timeout", HIDES, COUNTER(differences_hidden), NULL},
    [VERBS_LATE_LISTENER] = {"late-listener", HIDES, COUNTER(differences_hidden), NULL},
    [VERBS_DEFERRED_DISCONNECT] = {"deferred-disconnect", HIDES, COUNTER(differences_hidden), NULL},
    [VERBS_DEFERRED_CLOSE] = {"deferred-close", HIDES, COUNTER(differences_hidden), NULL},
    [VERBS_CLOSED_CHANNEL] = {"closed-channel", HIDES, COUNTER(differences_hidden),
                              "the wait ends with EBADF"},
    [VERBS_EVENT_ON_ARMING] = {"event-on-arming", HIDES, COUNTER(differences_hidden), NULL},
    [VERBS_LOOPBACK_ALIAS] = {"loopback-alias", HIDES, COUNTER(differences_hidden), NULL},
    [VERBS_RDMA_NETLINK] = {"rdma-netlink", HIDES, COUNTER(differences_hidden), NULL},
    [VERBS_LIBRDMACM_PD] = {"librdmacm-pd", HIDES, COUNTER(differences_hidden), NULL},

    [VERBS_RESPONDER_FIRST] = {"responder-first", SERVES, COUNTER(peer_workarounds),
                               "its requests have waited 250 ms"},
    [VERBS_SILENT_RESPONDER] = {"silent-responder", SERVES, COUNTER(peer_workarounds), NULL},
    [VERBS_DELAYED_FIN] = {"delayed-fin", SERVES, COUNTER(peer_workarounds), NULL},
    [VERBS_AVOIDED_RESEND] = {"avoided-resend", SERVES, COUNTER(peer_workarounds), NULL},
};

bool verbs_accommodates(const struct verbs_device *device, enum verbs_accommodation which)
{
    return !device->strict || table[which].class != FORGIVES;
}

void verbs_count_accommodation(struct verbs_device *device, struct verbs_qp *qp,
                               enum verbs_accommodation which)
{
    struct counters_set *set = qp ? &qp->counters->count : device->counters.port;

    __atomic_fetch_add(&set->values[table[which].counter], 1, __ATOMIC_RELAXED);
}

void verbs_count_process_accommodation(enum verbs_accommodation which)
{
    ENGINE_HOLD(verbs_devices->engine);
    verbs_count_accommodation(verbs_devices, NULL, which);
}

static void tell_rules(struct verbs_device *device, struct verbs_qp *qp,
                       const struct verbs_wqe *wqe, struct verbs_mr *mr,
                       enum verbs_accommodation which, const char *text)
{
    /* A late receive is told of as it is met, whatever comes of it. */
    if (table[which].class != FORGIVES || which == VERBS_LATE_RECEIVE)
        return;
    struct notice notice = {.mr = mr ? &mr->ibv : NULL, .text = text};

    notice.kind = which == VERBS_READ_DEPTH    ? NOTICE_READ_DEPTH
                  : which == VERBS_PATH_MTU    ? NOTICE_MTU_ABOVE_PORT
                  : which == VERBS_SWAPPED_KEY ? NOTICE_SWAPPED_KEY
                                               : NOTICE_FORGIVEN;
    notice.in_call = !wqe && !mr && which != VERBS_READ_DEPTH;
    verbs_tell(device, qp, wqe, &notice);
}

static bool count_if_on(struct verbs_device *device, struct verbs_qp *qp,
                        enum verbs_accommodation which)
{
    bool on = verbs_accommodates(device, which);

    if (on)
        verbs_count_accommodation(device, qp, which);
    return on;
}

static bool is_heard(const struct verbs_device *device)
{
    return util_explaining || verbs_listener(device);
}

static void explain(struct verbs_qp *qp, enum verbs_accommodation which, bool on,
                    const char *situation)
{
    const struct accommodation *row = &table[which];
    char line[512];

    if (!util_explaining)
        return;
    snprintf(line, sizeof(line), "%s; %s (%s%s)", situation,
             on ? row->outcome : "--strict does not forgive that", row->name,
             on && row->class == FORGIVES ? ", which --strict turns off" : "");
    if (qp)
        verbs_qp_explain(qp, "%s", line);
    else
        util_explain("%s", line);
}

bool verbs_accommodate(struct verbs_device *device, struct verbs_qp *qp,
                       enum verbs_accommodation which, const char *format, ...)
{
    bool on = count_if_on(device, qp, which);
    char situation[384];

    if (is_heard(device)) {
        UTIL_FORMAT(situation, format);
        tell_rules(device, qp, NULL, NULL, which, situation);
        explain(qp, which, on, situation);
    }
    return on;
}

bool verbs_forgive(struct verbs_qp *qp, const struct verbs_wqe *wqe, struct verbs_mr *mr,
                   enum verbs_accommodation which, const char *format, ...)
{
    struct verbs_qp *counted = qp->counters ? qp : NULL; /* see forward.c */
    bool on = count_if_on(qp->device, counted, which);
    char situation[384];

    if (is_heard(qp->device)) {
        UTIL_FORMAT(situation, format);
        tell_rules(qp->device, qp, wqe, mr, which, situation);
        explain(counted, which, on, situation);
    }
    return on;
}
