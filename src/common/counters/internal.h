/* What the files of this folder share. */
#pragma once

#include "common/counters/counters.h"

/* The writer's memory, which is mapped on first use. NULL if there is none to be had. */
struct counters_layout *counters_memory(struct counters *counters);

/* Makes the record, with what the writer's memory holds, and in its place. */
int counters_move_to_record(struct counters *counters);

/* Names the device, and hands the record to the readers. The writer has memory. */
int counters_show(struct counters *counters, const char *device_name);
