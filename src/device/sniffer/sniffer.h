/* Raw-packet QPs whose sniffer flow shows the RoCE packets of the user's processes on this host. */
#pragma once

#include "device/verbs/transport.h"

extern const struct verbs_transport sniffer_transport;

/* Lets sniffers, this process's or others', tap the device. Call it after broker_attach. */
void sniffer_attach(struct verbs_device *device);
