/*
 * A device: what a program finds in ibv_get_device_list. Any engine's lock lets a thread read it,
 * and changing it takes them all.
 */
#pragma once

#include <infiniband/verbs.h>

#include "common/counters/counters.h"
#include "common/host/host.h"
#include "common/profile/profile.h"
#include "common/snapshot/snapshot.h"
#include "device/engine/pause.h"
#include "device/fault/fault.h"
#include "device/verbs/lanes.h"
#include "device/verbs/numbers.h"

/* Programs and scripts that were written for adapters name any of the first four indexes. */
enum {
    VERBS_MAIN_GIDS = 4
};

/* In the order in which a program should destroy them. */
enum verbs_kind {
    VERBS_QP,
    VERBS_SRQ,
    VERBS_CQ,
    VERBS_CHANNEL,
    VERBS_MW,
    VERBS_MR,
    VERBS_AH,
    VERBS_XRCD,
    VERBS_PD,
    VERBS_TD,
    VERBS_KINDS,
};

/* Whether it is the worst legal device: see worst/worst.h. */
struct verbs_worst {
    bool on, scramble, seeded;
    uint64_t seed;
};

/* What a device is made from. The name and the faults are copied; the rest must last. */
struct verbs_setup {
    const char *name; /* without one, `stat` does not show the device */
    struct engine *engine;
    const struct verbs_transport *transport;
    const struct verbs_transport *raw_transport; /* for raw-packet QPs, or NULL */
    struct host_list *addresses;                 /* or NULL for all the host's */
    const struct host_address *gids;             /* in a simulation, a fixed GID table instead */
    unsigned gid_count;
    bool keeps_local;              /* traffic within the host goes on while its interface is down */
    const struct profile *profile; /* or NULL */
    const struct fault_spec *faults; /* or NULL */
    bool strict;
    struct verbs_worst worst;
};

struct verbs_device {
    struct ibv_device ibv;
    char zeros[256]; /* vendors' libraries look behind a device to see whether it is theirs */

    struct engine *engine; /* the root */
    struct verbs_lanes *lanes;
    const struct verbs_transport *transport, *raw_transport;
    void *transport_state, *raw_transport_state; /* theirs to set, after verbs_add_device */
    const struct profile *profile;               /* the adapter that it is like, or NULL */
    struct broker_client *broker;                /* on RoCE */
    bool strict;                                 /* for accommodation.c alone */
    bool port_active; /* while it is not, nothing may be sent or received */
    bool shares_host; /* it has only some of the host's addresses */
    unsigned index;   /* in the process's list */
    struct verbs_device *next;
    struct fault_state faults;
    struct counters counters;
    uint32_t wrong_pkeys, wrong_qkeys; /* for ibv_query_port; atomic */

    struct host_list *addresses;
    struct verbs_worst worst;

    struct snapshot_port *shown_port; /* NULL until the device is used */

    /* Of these two, the first device's serve them all. */
    struct snapshot snapshot;
    struct verbs_links {
        /* The CM's to set: a bond has changed its active interface. */
        void (*failed_over)(void *context, unsigned ifindex);
        void *context;
        bool open;
        struct engine_watch watch;
        struct engine_hooks hooks;
    } links;

    /* The rest is private to verbs. */
    struct {
        bool up; /* what the program is told */
        bool disabled, no_carrier, keeps_local;
        unsigned changes; /* of its addresses, as of the last GID_CHANGE */
    } link;
    const struct host_address *gids;
    unsigned gid_count;
    struct util_table qps, xrc_srqs; /* by number */
    struct util_table qps_by_ports;  /* on iWARP, the last to be connected between two ports */
    struct verbs_keys {
        struct verbs_key **slots; /* by the low bits of a key's index */
        uint32_t mask, count;
    } keys;
    struct util_list contexts;
    struct util_list abandoned; /* closed with objects left, to which the program has handles */
    uint32_t counts[VERBS_KINDS], last_handle;
    uint64_t locked_bytes;        /* of all its objects */
    bool shown;                   /* to readers of the counters */
    bool inherited;               /* it had open contexts at fork */
    struct verbs_peers *peers;    /* see verdict.c */
    struct util_list xrc_inboxes; /* see forward.c */
    struct engine_listener counters_listener;
    struct engine_hooks hooks;
    const struct notice_listener *listener; /* see notice.h */
    struct {                                /* see worst/doorbell.c */
        struct util_list waiting;
        struct engine_hooks hooks;
        uint64_t overtime;      /* see worst/poll.c */
        struct util_list spare; /* see worst/stage.c */
        size_t spare_bytes;
    } worst_state;
    /* Of `qps`, the newest with each low half of a number: on RoCE, all. Few pages are touched. */
    struct verbs_qp *qps_at_hand[1 << 16];
    struct verbs_numbers numbers; /* the RoCE transport takes and releases them */
};

/* The first of the process's devices. The list only grows, and a device lasts for ever. */
extern struct verbs_device *verbs_devices;

/* Makes a device, or returns NULL for want of memory. It opens nothing. One thread makes them all.
 */
struct verbs_device *verbs_add_device(const struct verbs_setup *setup);

static inline struct verbs_device *verbs_device(const struct ibv_context *context)
{
    return (struct verbs_device *)context->device;
}

/* These need no lock. */

/* In network order. */
__be64 verbs_device_guid(const struct verbs_device *device);

/* The address that GID index 0 has, or last had. */
const struct host_address *verbs_main_address(const struct verbs_device *device);

/*
 * The main address four times, then the list's others. A hole is NULL. That is the GID table unless
 * the device has a profile: see gids.h.
 */
unsigned verbs_gid_count(const struct verbs_device *device);
const struct host_address *verbs_gid(const struct verbs_device *device, unsigned index);
int verbs_gid_index(const struct verbs_device *device, const struct in6_addr *address);

/* Whether the address is one of the device's, or a multicast group. */
bool verbs_may_receive_at(const struct verbs_device *device, const struct in6_addr *address);

/* The port's active MTU, in bytes. */
uint32_t verbs_port_mtu(const struct verbs_device *device);

/* Takes the lock, and brings the port's state and GIDs up to date with its interface. */
void verbs_refresh_port(struct verbs_device *device);

/* These need every lock. */

/* Has every port follow its interface from now on. verbs_show_counters does so itself. */
void verbs_watch_links(struct verbs_device *device);

/* Disables the port or lets it follow its interface again, with the event. */
void verbs_set_port_active(struct verbs_device *device, bool active);

/* Shows the device to `stat`, if it is not shown yet. The first verbs object does so itself. */
void verbs_show_counters(struct verbs_device *device);

/* These need one engine's. */

/* The engine's share of the counts that belong to no QP. */
static inline struct counters_set *verbs_port_counters(struct verbs_device *device,
                                                       const struct engine *engine)
{
    _Static_assert((int)ENGINE_MAX <= (int)COUNTERS_SHARDS, "each engine has its own");
    return counters_port(&device->counters, engine->index);
}

/* The live QP with this number, or NULL. */
static inline struct verbs_qp *verbs_qp_find(const struct verbs_device *device, uint32_t number)
{
    struct verbs_qp *qp = device->qps_at_hand[(uint16_t)number];

    /* A QP starts with its handle. */
    return UTIL_LIKELY(qp && ((const struct ibv_qp *)qp)->qp_num == number)
               ? qp
               : util_table_get(&device->qps, number);
}
