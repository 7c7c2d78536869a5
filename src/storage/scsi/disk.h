/*
 * SCSI disks (SPC-4, SBC-3) over stores, apart from any transport.
 *
 * A command takes three steps: scsi_prepare says how much data it moves, the transport provides a
 * buffer and any data-out, and scsi_try or scsi_execute runs it. One thread makes all these calls
 * but scsi_execute, which any thread may make for a command that scsi_try has declined.
 */
#pragma once

#include <pthread.h>

#include "storage/scsi/codes.h"
#include "storage/scsi/store.h"

#define SCSI_DISKS_MAX 256
#define SCSI_TRANSFER_MAX (8U << 20)

/* Counts of the events that raise a unit attention. */
struct scsi_events {
    uint32_t resets, mode_changes;
};

struct scsi_disk {
    struct scsi_store store;
    uint64_t blocks;
    uint64_t identifier;
    bool descriptor_sense, software_protect; /* D_SENSE and SWP of the control mode page */
    struct scsi_events events;
    pthread_rwlock_t lock; /* held to use the store; alone, by a command that is atomic */
};

struct scsi_target {
    const char *name;
    unsigned count;
    struct scsi_disk disks[SCSI_DISKS_MAX];
};

/* One initiator's view of a target: an I_T nexus. */
struct scsi_nexus {
    struct scsi_target *target;
    uint32_t transfer_limit; /* in bytes, for the block limits page */
    struct scsi_events seen[SCSI_DISKS_MAX];
    bool power_on_reported[SCSI_DISKS_MAX]; /* false at first; a transport may know better */
};

enum scsi_direction {
    SCSI_NO_DATA,
    SCSI_DATA_IN,
    SCSI_DATA_OUT
};

struct scsi_command {
    /* From the transport, before scsi_prepare. */
    uint8_t cdb[SCSI_CDB_MAX];
    uint32_t lun;
    uint32_t offered; /* how much data-out the initiator has */

    /* From scsi_prepare. Running the command may lower the length of data-in. */
    enum scsi_direction direction;
    uint32_t length;

    /* From the transport: room for `length` bytes, with as much data-out as was offered. */
    uint8_t *data;

    /* The outcome. `store_error` is the negative errno behind it, if there is one. */
    uint8_t status, sense_length, sense[32];
    int store_error;

    /* This folder's own. */
    const struct scsi_operation *operation;
    struct scsi_nexus *nexus;
    struct scsi_disk *disk;
    uint64_t lba;
    uint32_t blocks;
    bool descriptor_sense;
};

/* Adds the next LUN, and takes the store over. Returns NULL, or a phrase that says why not. */
const char *scsi_target_add(struct scsi_target *target, const struct scsi_store *store);

/* Flushes every disk. Returns 0 or the first error. */
int scsi_target_flush(struct scsi_target *target);
void scsi_target_close(struct scsi_target *target);

void scsi_nexus_init(struct scsi_nexus *nexus, struct scsi_target *target, uint32_t transfer_limit);

/* The disk's part of a logical unit reset: default modes, and a unit attention for everyone. */
void scsi_disk_reset(struct scsi_disk *disk);

/* Decodes and checks a command. False means that it has failed, and has its outcome. */
bool scsi_prepare(struct scsi_command *command, struct scsi_nexus *nexus);

/* Runs a prepared command if that needs no waiting. */
bool scsi_try(struct scsi_command *command);
void scsi_execute(struct scsi_command *command);

/* Ends a command with CHECK CONDITION and no data. Returns false. */
bool scsi_fail(struct scsi_command *command, enum scsi_sense sense);
