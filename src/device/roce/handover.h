/*
 * Final ACKs between the processes of one user and host. A process that wants to delay ACKs first
 * hands its table of them (broker/acks.h) to the peer, over a connection that stays open. When that
 * closes, the peer takes its ACKs from the table. So nothing has to outlive the process but its
 * peer.
 */
#pragma once

#include "device/engine/pause.h"
#include "device/roce/barrier.h"

/* A device's end of it, on one engine. The root's alone is opened, and holds tables. */
struct roce_handovers {
    struct roce_barriers *barriers; /* their listener takes the connections */
    struct engine_listener listener;
    struct util_list given, held;
};

/* Towards one peer. It starts zeroed, but for `peer`. */
struct roce_handover {
    struct roce_peer *peer;
    struct engine_watch watch;
    struct util_list node;
    bool connected;
    uint64_t retry_time;
};

void roce_handovers_init(struct roce_handovers *handovers, struct roce_barriers *barriers);

/* Call it once the barriers are open. Returns 0 or a negative errno. */
int roce_handovers_open(struct roce_handovers *handovers);

/* It serves after fork too. */
void roce_handovers_close(struct roce_handovers *handovers);

/* Offers our table, and does not wait. peer->has_final_acks is set for as long as the peer has it.
 */
void roce_handover_begin(struct roce_handovers *handovers, struct roce_handover *handover);

/* Notices at once if the peer has gone, since a new process may have its numbers. */
void roce_handover_check(struct roce_handover *handover);

void roce_handover_end(struct roce_handover *handover);

/* For a process that has ended, though a child of it keeps its connection open. */
void roce_handovers_take_from(struct roce_handovers *handovers, uint8_t prefix);
