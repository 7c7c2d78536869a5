/*
 * The generic connection manager, for src/device/preload to offer as the rdma_cm device. It follows
 * the kernel's rules and errors. Call everything here between cm_enter and cm_leave, unless it says
 * otherwise; errors are negative errnos.
 */
#pragma once

#include <verbena/wire/route.h>

#include "device/cm/handshake.h"

/* One CM serves all of the process's devices, which share an engine. Its fields are its own. */
struct cm {
    struct engine *engine;
    const struct cm_handshake *handshake;
    bool separate_ports;
    bool busy; /* a thread of the program is inside */
    struct engine_hooks hooks;
    struct util_table ids, groups; /* by handle */
    uint32_t last_id, last_group;
    struct util_table ports; /* by number */
    unsigned next_ephemeral;
    struct util_table ib_devices; /* by the device's index */
    struct util_list ib_listeners;
    _Atomic uint8_t held_ports[(UINT16_MAX + 1) / 8]; /* a bit each, for readers without the lock */
};

/* Call it on a zeroed CM, once the devices exist. It opens nothing, and takes the lock itself. */
void cm_init(struct cm *cm, const struct cm_handshake *handshake, bool separate_ports);

/*
 * Takes the engine's lock, and keeps the program's other threads out of the CM. So a call may let
 * go of the lock while it waits for the broker or reads /proc, and its id and the ports stay.
 */
void cm_enter(struct cm *cm);
void cm_leave(struct cm *cm);

/* Channels and events */

struct cm_channel {
    struct cm *cm;
    int fd; /* has a byte to peek at while there is an event */
    bool signalled;
    struct util_list events;
    struct util_list ids;
    pid_t disconnect_reader; /* the thread that read a DISCONNECTED, until the next read; or 0 */
    uint64_t disconnect_time;
    struct snapshot_channel *shown;
};

bool cm_channel_blocks(const struct cm_channel *channel);

/* Whether closing the channel should wait, since another thread is about to read it again. */
bool cm_channel_awaits_reader(const struct cm_channel *channel);

struct cm_event {
    enum cm_event_type type;
    int status;
    uint64_t cookie; /* the id's; the listener's for a request, and the group's for a join */
    uint32_t handle; /* likewise, but the new id's for a request */
    bool datagram;
    struct cm_parameters parameters;
    struct ibv_ah_attr destination; /* for datagrams */
    uint64_t argument;              /* of an event that the program wrote */
};

/* `flags` are SOCK_NONBLOCK and SOCK_CLOEXEC. The descriptor is the program's to close. */
int cm_channel_open(struct cm *cm, struct cm_channel *channel, int flags);

/* Destroys the channel's ids, and does not touch its descriptor. */
void cm_channel_close(struct cm_channel *channel);

/* Takes the oldest event, if there is one. */
bool cm_channel_read(struct cm_channel *channel, struct cm_event *event);

/* Queues an event of the program's own. */
int cm_write_event(struct cm_id *id, unsigned type, int status, uint64_t argument);

/* Moves the id, with its unread events. */
void cm_migrate(struct cm_id *id, struct cm_channel *to);

/* Ids */

/* `qp_type` counts only in the InfiniBand port space. */
int cm_create(struct cm_channel *channel, uint64_t cookie, unsigned space, unsigned qp_type,
              struct cm_id **id);
void cm_destroy(struct cm_id *id);

/* Gives DEVICE_REMOVAL to the ids on the device, and ends them. Call it outside cm_enter, with
 * the lock, while the CM is not busy. */
void cm_remove_device(struct cm *cm, const struct verbs_device *device);

/* Whether that has happened to the id, which can then only be destroyed. */
bool cm_is_removed(const struct cm_id *id);

/* The id with this handle, or NULL. */
struct cm_id *cm_find(const struct cm *cm, uint32_t handle);

/* These have the values of librdmacm's RDMA_OPTION_ID_ names. */
enum cm_option {
    CM_OPTION_TOS,
    CM_OPTION_REUSE_ADDRESS,
    CM_OPTION_IPV6_ONLY,
    CM_OPTION_ACK_TIMEOUT,
};

int cm_set_option(struct cm_id *id, enum cm_option option, int value);

/* Addresses: AF_INET or AF_INET6. A source may also be AF_UNSPEC. */

int cm_bind(struct cm_id *id, const struct sockaddr *address);
int cm_resolve_address(struct cm_id *id, const struct sockaddr *source,
                       const struct sockaddr *destination, uint32_t timeout_ms);
int cm_resolve_route(struct cm_id *id);

/* Whether the id is attached to its device, as one with a specific local address is. */
bool cm_has_device(const struct cm_id *id);

/* Whether it has a path record: on RoCE, once its route is resolved. */
bool cm_has_path(const struct cm_id *id);

/* The way from the id's local address to `remote`, with the id's options. */
struct cm_path_record {
    struct verbena_route route;
    uint8_t ack_timeout;
    enum ibv_mtu mtu;
};

struct cm_path_record cm_path_to(const struct cm_id *id, const struct in6_addr *remote);

/* Connections */

int cm_listen(struct cm_id *id, uint32_t backlog);
int cm_connect(struct cm_id *id, const struct cm_parameters *parameters);
int cm_accept(struct cm_id *id, uint64_t cookie, const struct cm_parameters *parameters);
int cm_confirm(struct cm_id *id);
int cm_reject(struct cm_id *id, const struct cm_parameters *parameters, uint8_t reason);
int cm_notify(struct cm_id *id, enum ibv_event_type event);
int cm_disconnect(struct cm_id *id);

/* `attr` is zeroed but for qp_state. */
int cm_qp_attributes(struct cm_id *id, struct ibv_qp_attr *attr, int *mask);

/* Multicast. Joining only names the group: librdmacm attaches the QP. */

int cm_join(struct cm_id *id, const struct sockaddr *address, uint64_t cookie, uint32_t *handle);
int cm_leave_group(struct cm_channel *channel, uint32_t handle, uint32_t *events_read);

/* The program's own sockets */

/* Whether one of the process's ids may hold this port number. It needs no lock. */
bool cm_port_may_be_held(const struct cm *cm, uint16_t number);

/* Lets the program's socket share the port with a RoCE id. Returns whether it should bind again. */
bool cm_port_share(struct cm *cm, int fd, const struct sockaddr *address);
