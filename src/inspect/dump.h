/* `verbena dump`: reads a source, and prints or saves its RDMA packets. */
#pragma once

#include "inspect/filter.h"
#include "inspect/print/print.h"
#include "inspect/save/output.h"
#include "inspect/save/saver.h"

struct inspect_dump_options {
    struct inspect_save_options save; /* its path is NULL if nothing is to be saved */
    uint64_t limit;                   /* packets; 0 for no limit */
    struct inspect_filter *stop_on;   /* or NULL */
    uint64_t stop_after;              /* packets after the first that `stop_on` passes */
    uint16_t roce_port;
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
