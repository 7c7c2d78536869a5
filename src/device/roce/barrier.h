/*
 * Barriers between the devices of one host, whatever link carries their packets. A device replies
 * to a barrier request once it has read, and answered, all that reached it before. So silence up to
 * the reply means only that its process is stopped or starved, which no adapter would be.
 */
#pragma once

#include "device/broker/client.h"
#include "device/roce/link.h"

/*
 * Starts replying for the lease's prefix. `catch_up` reads and answers what has arrived on every
 * link. Returns 0 or a negative errno.
 */
int roce_barrier_open(const struct broker_lease *lease, void (*catch_up)(void));

/* It serves after fork too. */
void roce_barrier_close(void);

/* As judge_silence in struct roce_network. It sends requests as needed, and never blocks. */
enum roce_silence roce_barrier_judge(struct roce_peer *peer, uint64_t began, uint64_t ended);
