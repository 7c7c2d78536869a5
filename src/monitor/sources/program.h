/* One record of a program's counters, and how it enters a reading. */
#pragma once

#include "common/counters/reader.h"
#include "monitor/sources/accounts.h"

struct monitor_program {
    struct record_view view;
    enum counters_origin origin;      /* when it was found; only to order the programs */
    struct monitor_workload workload; /* likewise; its job's totals keep to that */
    struct counters_set total;        /* never falls */
};

/* What the programs of one reading share. */
struct monitor_sweep {
    const struct monitor_local_options *options;
    struct monitor_accounts *accounts;
    const struct monitor_reading *reading; /* NULL if only ended programs are wanted */
    struct util_table device_qps; /* Verbena's, by process and number; the caller clears it */
};

/* Takes over the view. */
void monitor_program_init(struct monitor_program *program, const struct record_view *view);

/*
 * Adds it to the accounts and, unless it has ended, to the reading. Verbena's devices must come
 * before the layers above them. Returns false, having added nothing, if the record is damaged.
 */
bool monitor_program_read(struct monitor_program *program, struct monitor_sweep *sweep, bool ended);
