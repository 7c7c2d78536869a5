/* The ways in which `dump` shows an event. */
#pragma once

#include "inspect/decode/event.h"
#include "inspect/print/out.h"

/* As tcpdump's -t, given once, twice and so on. */
enum inspect_clock {
    INSPECT_CLOCK_OF_DAY,
    INSPECT_CLOCK_NONE,
    INSPECT_CLOCK_EPOCH,
    INSPECT_CLOCK_SINCE_PREVIOUS,
    INSPECT_CLOCK_DATE,
    INSPECT_CLOCK_SINCE_FIRST,
};

struct inspect_printer {
    struct inspect_out *out;
    enum inspect_clock clock;
    bool nanoseconds;
    bool colour;

    /* These start as zero. */
    bool has_printed;
    uint64_t origin;
    uint64_t second;
    char second_text[32];
    size_t second_length;

    /* Text that recurs, kept ready to be copied. */
    struct inspect_hosts_text {
        uint64_t key;
        uint8_t length;
        char text[119];
    } hosts[256];
    struct inspect_opcode_text {
        uint8_t length;
        char text[63];
    } opcodes[256];
};

void inspect_print_line(struct inspect_printer *printer, const struct inspect_event *event);

/* Every field, one header a line. */
void inspect_print_headers(struct inspect_out *out, const struct inspect_event *event);
void inspect_print_json(struct inspect_out *out, const struct inspect_event *event,
                        bool with_bytes);

/* The packet in hexadecimal, from its link-layer header or from the one after, and as text too. */
void inspect_print_hex(struct inspect_out *out, const struct inspect_event *event, bool with_link,
                       bool with_text);
