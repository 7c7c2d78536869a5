/* Writes frames as pcap or pcapng, in nanoseconds and this host's byte order. */
#pragma once

#include "inspect/print/out.h"
#include "inspect/source/source.h"

struct inspect_writer {
    bool pcapng;
    uint32_t snap;
    uint64_t size; /* of the file so far */

    /* An interface keeps its number from file to file, so that the pieces have the same taps. */
    uint32_t *numbers; /* one more than that, by its number in the source */
    uint32_t number_count;
    struct inspect_written_interface {
        int link;
        const char *name;
    } * interfaces;
    uint32_t interface_count;
    uint32_t described; /* in this file */

    struct inspect_out out;
};

/* `link` is that of all frames in pcap, and of the first interface of an empty pcapng file. */
void inspect_writer_start(struct inspect_writer *writer, int fd, bool pcapng, int link,
                          uint32_t snap);

/* Cuts the frame to the snap length. */
void inspect_writer_add(struct inspect_writer *writer, const struct inspect_record *record);

/* Returns 0, or the errno of the first write that failed. */
int inspect_writer_finish(struct inspect_writer *writer, int link);

/* After the last file of a series. */
void inspect_writer_clear(struct inspect_writer *writer);
