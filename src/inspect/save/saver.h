/* `dump -w`: saves frames to a file, or to a series of files as tcpdump's -C, -G and -W do. */
#pragma once

#include "inspect/source/source.h"

struct inspect_save_options {
    const char *path; /* "-" is standard output; with `period` it is a format for strftime */
    uint32_t snap;
    bool pcapng; /* even where pcap would do */
    bool eager;  /* replace an older file at once, for those who read it as it grows */
    /* 0 where not wanted. */
    uint64_t file_size; /* -C, in bytes */
    uint32_t period;    /* -G, in seconds */
    uint32_t files;     /* -W */
};

struct inspect_saver;

/* The saver leaves the reason for any failure, now or later, in `problem`. */
struct inspect_saver *inspect_saver_open(const struct inspect_save_options *options,
                                         const struct inspect_source *source,
                                         struct inspect_problem *problem);

/* To be told the time of every frame. Returns false once -W periods have passed, or on failure. */
bool inspect_saver_advance(struct inspect_saver *saver, uint64_t time);

bool inspect_saver_add(struct inspect_saver *saver, const struct inspect_record *record);
void inspect_saver_flush(struct inspect_saver *saver);

/* Returns false if anything has failed. Unless `complete`, an older file of that name is kept. */
bool inspect_saver_close(struct inspect_saver *saver, bool complete);
