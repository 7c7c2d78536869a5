/* What the files of the generic connection manager share. */
#pragma once

#include "device/cm/cm.h"
#include "device/cm/kinds.h"
#include "device/verbs/transport.h"

/* id.c */

static inline bool cm_is_datagram(const struct cm_id *id)
{
    return id->qp_type == IBV_QPT_UD;
}

/* A new id in no channel, or NULL. */
struct cm_id *cm_allocate(struct cm *cm, enum cm_space space, enum ibv_qp_type qp_type);

/* Set the local address first, and call cm_set_state afterwards. */
void cm_set_device(struct cm_id *id, struct verbs_device *device);

/* Starts the id's wait, which calls `expired` after `delay` unless the state changes first. */
void cm_start_wait(struct cm_id *id, void (*expired)(struct engine_timer *timer), uint64_t delay);

/* Also ends the id's wait, and shows the id in the counters. */
void cm_set_state(struct cm_id *id, enum cm_state state);

/* Refuses `call` with EINVAL, because it `needs` something that the id's state is not. */
int cm_wrong_state(const struct cm_id *id, const char *call, const char *needs) UTIL_COLD;

/* channel.c */

struct cm_group {
    struct util_list node;
    struct cm_id *id;
    uint32_t handle;
    uint32_t events_read;
};

/*
 * Queues an event of `id`. A request names the id that it has made, and a join its group; else both
 * are NULL. Returns 0 or -ENOMEM.
 */
int cm_queue(struct cm_id *id, const struct cm_event *event, struct cm_id *child,
             struct cm_group *group);

/* Drops the unread events of one of the id's groups, or else all, with the ids that they made. */
void cm_drop_events(struct cm_id *id, const struct cm_group *group);

/* In the child after fork. */
void cm_forget_events(struct cm_id *id);

/* address.c */

/* Refuses `call` unless the address is a wildcard or one of the device's. */
int cm_check_address(const struct cm_id *id, const char *call, const struct in6_addr *address);

/* Binds to the IPv4 wildcard and an ephemeral port. */
int cm_bind_anywhere(struct cm_id *id);

/* The path as verbs wants it. */
struct ibv_ah_attr cm_address_vector(const struct verbs_device *device,
                                     const struct cm_path_record *path);

/* failover.c */

/* Call it once the id has its local address and its device. */
void cm_note_interface(struct cm_id *id);

/* For struct verbs_links; the context is the CM. */
void cm_on_failover(void *context, unsigned ifindex);

/* multicast.c */

void cm_leave_all(struct cm_id *id);
