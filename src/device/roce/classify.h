/* What the stage of faults asks the protocol. */
#pragma once

#include "device/roce/link.h"

/* Call it once for each packet, from the link's `send`. `sender` is its burst's flow. */
struct fault_packet roce_classify(struct roce_device *roce, uint32_t sender,
                                  const struct verbena_ib *packet);
