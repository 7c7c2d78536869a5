/* `verbena dump`: reads a source, and prints or saves its RDMA packets. */
#pragma once

#include "inspect/filter.h"
#include "inspect/print/print.h"

struct inspect_dump_options {
    const char *save_to; /* or NULL; "-" is standard output */
    uint64_t limit;      /* packets; 0 for no limit */
    bool print;
    bool json;
    bool verbose;
    bool colour;
    bool unbuffered;
    bool nanoseconds;
    unsigned hex; /* 1: from the network header on; 2: with the link layer's */
    bool hex_text;
    enum inspect_clock clock;
};

bool inspect_dump(struct inspect_source *source, struct inspect_filter *filter,
                  const struct inspect_dump_options *options, struct inspect_problem *problem);

/* Refuses an output file that is the source's own file, which writing would destroy. */
bool inspect_check_output(const struct inspect_source *source, const char *path,
                          struct inspect_problem *problem);
