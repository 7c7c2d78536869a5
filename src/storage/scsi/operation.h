/* What the files that implement commands share. */
#pragma once

#include "storage/scsi/disk.h"
#include "wire/bytes.h"

#define SCSI_REPLY_MAX 4096 /* no parameter data that we return is longer */
#define SCSI_GRANULE 4096   /* of the page cache, and of the holes in most file systems */
#define SCSI_UNMAP_BLOCKS_MAX (1U << 20)
#define SCSI_UNMAP_RANGES_MAX 256
#define SCSI_COMPARE_MAX 128
#define SCSI_WRITE_SAME_MAX (1U << 15)

enum scsi_operation_flag {
    SCSI_HAS_ACTION = 1 << 0, /* byte 1 of the CDB holds a service action */
    SCSI_ANY_LUN = 1 << 1,    /* it is answered for absent LUNs, and past a unit attention */
    SCSI_WRITES = 1 << 2,
    SCSI_WAITS = 1 << 3, /* it calls the store, and may touch nothing else that changes */
    SCSI_THIN = 1 << 4,  /* it exists only where the store can discard */
    SCSI_ATOMIC = 1 << 5,
};

struct scsi_operation {
    /* The CDB usage data of SPC-4: the opcode, any service action, and the bits that we read. */
    uint8_t usage[SCSI_CDB_MAX];
    unsigned flags;
    bool (*prepare)(struct scsi_command *command); /* NULL if there is nothing to check */
    void (*execute)(struct scsi_command *command); /* NULL if there is nothing to do */
};

static inline unsigned scsi_cdb_length(uint8_t opcode)
{
    static const uint8_t by_group[8] = {6, 10, 10, 16, 16, 12, 16, 16};

    return by_group[opcode >> 5];
}

/* Like scsi_fail: INVALID FIELD IN CDB at that byte, and MISCOMPARE at that offset of the data. */
bool scsi_fail_field(struct scsi_command *command, unsigned byte);
bool scsi_fail_compare(struct scsi_command *command, uint32_t offset);

/* For `prepare`: the command returns parameter data, up to its allocation length. */
bool scsi_expect_reply(struct scsi_command *command, uint32_t allocation);
/* For `execute`: returns as much of the data as was asked for. */
void scsi_reply(struct scsi_command *command, const uint8_t *data, size_t length);
/* For `prepare`: the command takes a parameter list. */
bool scsi_expect_list(struct scsi_command *command, uint32_t length);

/* block.c */
bool scsi_prepare_read(struct scsi_command *command);
bool scsi_try_read(struct scsi_command *command);
void scsi_read(struct scsi_command *command);
bool scsi_prepare_write(struct scsi_command *command);
void scsi_write(struct scsi_command *command);
bool scsi_prepare_verify(struct scsi_command *command);
void scsi_verify(struct scsi_command *command);
bool scsi_prepare_write_verify(struct scsi_command *command);
void scsi_write_verify(struct scsi_command *command);
bool scsi_prepare_compare_write(struct scsi_command *command);
void scsi_compare_write(struct scsi_command *command);
void scsi_or_write(struct scsi_command *command);
bool scsi_prepare_range(struct scsi_command *command);
void scsi_sync_cache(struct scsi_command *command);
bool scsi_prepare_start_stop(struct scsi_command *command);
bool scsi_prepare_write_same(struct scsi_command *command);
void scsi_write_same(struct scsi_command *command);
bool scsi_prepare_unmap(struct scsi_command *command);
void scsi_unmap(struct scsi_command *command);
bool scsi_prepare_lba_status(struct scsi_command *command);
void scsi_lba_status(struct scsi_command *command);

/* inquiry.c */
bool scsi_prepare_inquiry(struct scsi_command *command);
void scsi_inquiry(struct scsi_command *command);
bool scsi_prepare_capacity(struct scsi_command *command);
void scsi_capacity(struct scsi_command *command);
bool scsi_prepare_report(struct scsi_command *command);
void scsi_report_luns(struct scsi_command *command);

/* mode.c */
bool scsi_prepare_mode_sense(struct scsi_command *command);
void scsi_mode_sense(struct scsi_command *command);
bool scsi_prepare_mode_select(struct scsi_command *command);
void scsi_mode_select(struct scsi_command *command);
