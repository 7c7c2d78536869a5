/*
 * The bytes of a capture file, made fit for libpcap: gzip is undone, and a pcapng file's interfaces
 * are made to look alike, since libpcap refuses those that differ in link type or snap length.
 */
#pragma once

#include <stdio.h>
#include <zlib.h>

#include "inspect/source/source.h"

#define INSPECT_INPUT_BUFFER (128 * 1024)
#define INSPECT_PCAPNG_PEEK 16
#define INSPECT_PCAPNG_INTERFACES 4096
/* The packet blocks that can lie between this layer and libpcap, in stdio's buffer. */
#define INSPECT_PCAPNG_QUEUE (2 * INSPECT_INPUT_BUFFER / INSPECT_PCAPNG_PEEK)

struct inspect_pcapng {
    bool swapped;
    bool has_link;
    uint16_t first_link;
    uint32_t interfaces;
    uint64_t to_next_block;
    uint32_t queued, taken;
    uint16_t links[INSPECT_PCAPNG_INTERFACES];
    uint16_t queue[INSPECT_PCAPNG_QUEUE];
    uint16_t queued_interfaces[INSPECT_PCAPNG_QUEUE];
};

/*
 * Looks at, and patches, the next bytes of the file. Returns how many of them are done; the rest,
 * fewer than INSPECT_PCAPNG_PEEK, must be offered again with what follows.
 */
size_t inspect_pcapng_pass(struct inspect_pcapng *pcapng, uint8_t *bytes, size_t count);

/* The link type, as the file numbers it, of the next packet that libpcap has returned. */
int inspect_pcapng_link(struct inspect_pcapng *pcapng);

struct inspect_input {
    int fd;
    bool regular;
    const struct inspect_idle *idle;
    uint64_t size;     /* of a regular file */
    uint64_t consumed; /* of the file's own bytes */
    uint64_t produced;
    int error;        /* an errno from reading */
    bool gzip_broken; /* the compressed data is damaged */
    bool gzip_cut;
    uint8_t magic[4]; /* the first bytes, after decompression */

    z_stream *gzip;
    bool gzip_between; /* at the end of a member */
    struct inspect_pcapng *pcapng;
    uint8_t held[INSPECT_PCAPNG_PEEK]; /* read, and still to be handed on */
    size_t held_count;
    uint8_t compressed[INSPECT_INPUT_BUFFER];
    char buffer[INSPECT_INPUT_BUFFER];
};

/* Reads `input->fd`; all else but `idle` starts as zero. Closing the stream frees what it adds. */
FILE *inspect_input_open(struct inspect_input *input);
