/* RoCEv2, as the rest of the device sees it. Everything here needs every engine's lock. */
#pragma once

#include "device/verbs/transport.h"

struct roce_settings {
    bool wire;      /* real packets, even within the host */
    bool unbatched; /* one packet a datagram, as where the kernel refuses more */
};

extern const struct verbs_transport roce_transport;

/*
 * Gives a device whose transport is roce_transport the real network, for as long as the process
 * lasts. It opens nothing, and needs no lock. Returns 0 or -ENOMEM.
 */
int roce_attach(struct verbs_device *device, const struct roce_settings *settings);

/*
 * Sends a management datagram from QP 1 to QP 1 as a real packet, through the faults, the capture
 * and the counters. It needs no lease from the broker. Returns 0 or a negative errno.
 */
int roce_send_mad(struct verbs_device *device, const struct verbena_route *path, const void *mad,
                  size_t length);

/* Whether the device is in use without UDP port 4791, so that it can reach peers only by rings. */
bool roce_lacks_port(struct verbs_device *device);
