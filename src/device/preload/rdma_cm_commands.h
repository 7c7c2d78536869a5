/* The commands of the rdma_cm device: version 4 of the kernel's interface. */
#pragma once

#include "device/cm/cm.h"

/*
 * Carries out one write to the device. The caller has entered the engine. Returns 0 or a negative
 * errno, which is -EAGAIN only if the command wants an event and there is none.
 */
int preload_rdma_cm_command(struct cm_channel *channel, const void *buffer, size_t size);

/* The channel of an open device, or NULL. The same lock is needed. */
struct cm_channel *preload_rdma_cm_channel(int fd);
