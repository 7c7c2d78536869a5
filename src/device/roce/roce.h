/* RoCEv2, as the rest of the device sees it. Everything here needs the device lock. */
#pragma once

#include "device/verbs/transport.h"

struct roce_settings {
    bool wire;      /* real packets, even within the host */
    bool unbatched; /* one packet a datagram, as where the kernel refuses more */
};

/* Call once, before the transport is used. It opens nothing. */
void roce_configure(const struct roce_settings *settings);

extern const struct verbs_transport roce_transport;

/*
 * Sends a management datagram from QP 1 to QP 1 as a real packet, through the faults, the capture
 * and the counters. It needs no lease from the broker. Returns 0 or a negative errno.
 */
int roce_send_mad(const struct verbena_route *path, const void *mad, size_t length);
