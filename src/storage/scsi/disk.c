/* The table of commands, and the rules that all of them follow. */
#include <string.h>

#include "common/util/hash.h"
#include "storage/scsi/operation.h"

#define NACA 0x04 /* in the control byte */

static bool prepare_request_sense(struct scsi_command *command);
static void request_sense(struct scsi_command *command);
static void report_opcodes(struct scsi_command *command);

#define F2 0xff, 0xff
#define F4 F2, F2
#define RANGE_6 0x1f, F2, 0xff
#define RANGE_10 F4, 0, F2
#define RANGE_12 F4, F4
#define RANGE_16 F4, F4, F4
#define UPDATES (SCSI_WRITES | SCSI_WAITS)

/* clang-format off */
static const struct scsi_operation operations[] = {
    {{SCSI_READ_16, 0xf8, RANGE_16}, SCSI_WAITS, scsi_prepare_read, scsi_read},
    {{SCSI_READ_10, 0xf8, RANGE_10}, SCSI_WAITS, scsi_prepare_read, scsi_read},
    {{SCSI_WRITE_16, 0xf8, RANGE_16}, UPDATES, scsi_prepare_write, scsi_write},
    {{SCSI_WRITE_10, 0xf8, RANGE_10}, UPDATES, scsi_prepare_write, scsi_write},
    {{SCSI_READ_12, 0xf8, RANGE_12}, SCSI_WAITS, scsi_prepare_read, scsi_read},
    {{SCSI_READ_6, RANGE_6}, SCSI_WAITS, scsi_prepare_read, scsi_read},
    {{SCSI_WRITE_12, 0xf8, RANGE_12}, UPDATES, scsi_prepare_write, scsi_write},
    {{SCSI_WRITE_6, RANGE_6}, UPDATES, scsi_prepare_write, scsi_write},
    {{SCSI_VERIFY_10, 0xf6, RANGE_10}, SCSI_WAITS, scsi_prepare_verify, scsi_verify},
    {{SCSI_VERIFY_12, 0xf6, RANGE_12}, SCSI_WAITS, scsi_prepare_verify, scsi_verify},
    {{SCSI_VERIFY_16, 0xf6, RANGE_16}, SCSI_WAITS, scsi_prepare_verify, scsi_verify},
    {{SCSI_WRITE_VERIFY_10, 0xf6, RANGE_10}, UPDATES, scsi_prepare_write_verify, scsi_write_verify},
    {{SCSI_WRITE_VERIFY_12, 0xf6, RANGE_12}, UPDATES, scsi_prepare_write_verify, scsi_write_verify},
    {{SCSI_WRITE_VERIFY_16, 0xf6, RANGE_16}, UPDATES, scsi_prepare_write_verify, scsi_write_verify},
    {{SCSI_COMPARE_AND_WRITE, 0xf8, F4, F4, 0, 0, 0, 0xff}, UPDATES | SCSI_ATOMIC,
     scsi_prepare_compare_write, scsi_compare_write},
    {{SCSI_OR_WRITE, 0xf8, RANGE_16}, UPDATES | SCSI_ATOMIC, scsi_prepare_write, scsi_or_write},
    {{SCSI_SYNC_CACHE_10, 0, RANGE_10}, SCSI_WAITS, scsi_prepare_range, scsi_sync_cache},
    {{SCSI_SYNC_CACHE_16, 0, RANGE_16}, SCSI_WAITS, scsi_prepare_range, scsi_sync_cache},
    {{SCSI_PREFETCH_10, 0x02, RANGE_10}, 0, scsi_prepare_range, NULL},
    {{SCSI_PREFETCH_16, 0x02, RANGE_16}, 0, scsi_prepare_range, NULL},
    {{SCSI_WRITE_SAME_10, 0xf8, RANGE_10}, UPDATES, scsi_prepare_write_same, scsi_write_same},
    {{SCSI_WRITE_SAME_16, 0xf9, RANGE_16}, UPDATES, scsi_prepare_write_same, scsi_write_same},
    {{SCSI_UNMAP, 0x01, 0, 0, 0, 0, 0, F2}, UPDATES | SCSI_THIN, scsi_prepare_unmap, scsi_unmap},
    {{SCSI_SERVICE_IN_16, SCSI_GET_LBA_STATUS, RANGE_16}, SCSI_HAS_ACTION | SCSI_WAITS,
     scsi_prepare_lba_status, scsi_lba_status},
    {{SCSI_TEST_UNIT_READY}, 0, NULL, NULL},
    {{SCSI_PREVENT_ALLOW, 0, 0, 0, 0x03}, 0, NULL, NULL},
    {{SCSI_START_STOP_UNIT, 0x01, 0, 0, 0xf7}, SCSI_WAITS, scsi_prepare_start_stop,
     scsi_sync_cache},
    {{SCSI_REQUEST_SENSE, 0x01, 0, 0, 0xff}, SCSI_ANY_LUN, prepare_request_sense, request_sense},
    {{SCSI_INQUIRY, 0x01, 0xff, F2}, SCSI_ANY_LUN, scsi_prepare_inquiry, scsi_inquiry},
    {{SCSI_REPORT_LUNS, 0, 0xff, 0, 0, 0, F4}, SCSI_ANY_LUN, scsi_prepare_report, scsi_report_luns},
    {{SCSI_READ_CAPACITY_10}, 0, scsi_prepare_capacity, scsi_capacity},
    {{SCSI_SERVICE_IN_16, SCSI_READ_CAPACITY_16, [10] = F4}, SCSI_HAS_ACTION,
     scsi_prepare_capacity, scsi_capacity},
    {{SCSI_MODE_SENSE_6, 0x08, F2, 0xff}, 0, scsi_prepare_mode_sense, scsi_mode_sense},
    {{SCSI_MODE_SENSE_10, 0x18, F2, 0, 0, 0, F2}, 0, scsi_prepare_mode_sense, scsi_mode_sense},
    {{SCSI_MODE_SELECT_6, 0x11, 0, 0, 0xff}, 0, scsi_prepare_mode_select, scsi_mode_select},
    {{SCSI_MODE_SELECT_10, 0x11, [7] = F2}, 0, scsi_prepare_mode_select, scsi_mode_select},
    {{SCSI_MAINTENANCE_IN, SCSI_REPORT_OPCODES, 0x87, 0xff, F2, F4}, SCSI_HAS_ACTION,
     scsi_prepare_report, report_opcodes},
};
/* clang-format on */

static bool exists_on(const struct scsi_operation *operation, const struct scsi_disk *disk)
{
    /* A read-only disk knows every way of writing, so that each is refused for the true reason. */
    return !(operation->flags & SCSI_THIN) || !disk || disk->store.ops.discard ||
           !disk->store.ops.write;
}

/* `action` is ignored for an opcode that has none; -1 matches any. */
static const struct scsi_operation *find(const struct scsi_disk *disk, uint8_t opcode, int action)
{
    for (const struct scsi_operation *o = operations; o < operations + UTIL_COUNT(operations); o++)
        if (o->usage[0] == opcode && exists_on(o, disk) &&
            (!(o->flags & SCSI_HAS_ACTION) || action < 0 || o->usage[1] == action))
            return o;
    return NULL;
}

/* Sense data */

static uint8_t format_sense(uint8_t *out, enum scsi_sense sense, bool descriptors)
{
    memset(out, 0, 18);
    out[0] = descriptors ? 0x72 : 0x70;
    out[descriptors ? 1 : 2] = SCSI_SENSE_KEY(sense);
    wire_put16(out + (descriptors ? 2 : 12), (uint16_t)sense);
    out[7] = descriptors ? 0 : 10;
    return 8 + out[7];
}

bool scsi_fail(struct scsi_command *command, enum scsi_sense sense)
{
    command->status = SCSI_CHECK_CONDITION;
    command->sense_length = format_sense(command->sense, sense, command->descriptor_sense);
    command->length = 0;
    return false;
}

static uint8_t *add_descriptor(struct scsi_command *command, uint8_t type, uint8_t length)
{
    uint8_t *descriptor = memset(command->sense + 8, 0, length);

    descriptor[0] = type;
    descriptor[1] = length - 2;
    command->sense[7] = length;
    command->sense_length = 8 + length;
    return descriptor;
}

bool scsi_fail_field(struct scsi_command *command, unsigned byte)
{
    scsi_fail(command, SCSI_INVALID_FIELD_IN_CDB);
    uint8_t *pointer =
        command->descriptor_sense ? add_descriptor(command, 2, 8) + 4 : command->sense + 15;
    pointer[0] = 0xc0; /* valid, and in the CDB */
    wire_put16(pointer + 1, (uint16_t)byte);
    return false;
}

bool scsi_fail_compare(struct scsi_command *command, uint32_t offset)
{
    scsi_fail(command, SCSI_MISCOMPARE);
    if (command->descriptor_sense) {
        uint8_t *information = add_descriptor(command, 0, 12);

        information[2] = 0x80;
        wire_put64(information + 4, offset);
    } else {
        command->sense[0] |= 0x80;
        wire_put32(command->sense + 3, offset);
    }
    return false;
}

/* Takes the next unit attention that this initiator has not had. */
static enum scsi_sense take_attention(struct scsi_command *command)
{
    const struct scsi_events *events = &command->disk->events;
    struct scsi_events *seen = &command->nexus->seen[command->lun];
    enum scsi_sense sense = SCSI_NO_SENSE;

    if (!command->nexus->power_on_reported[command->lun])
        sense = SCSI_POWER_ON_OR_RESET;
    else if (seen->resets != events->resets)
        sense = SCSI_RESET_OCCURRED;
    else if (seen->mode_changes != events->mode_changes)
        sense = SCSI_MODE_CHANGED;
    *seen = *events;
    command->nexus->power_on_reported[command->lun] = true;
    return sense;
}

static bool prepare_request_sense(struct scsi_command *command)
{
    return scsi_expect_reply(command, command->cdb[4]);
}

static void request_sense(struct scsi_command *command)
{
    enum scsi_sense sense = command->disk ? take_attention(command) : SCSI_LUN_NOT_SUPPORTED;
    uint8_t data[18];

    scsi_reply(command, data, format_sense(data, sense, command->cdb[1] & 1));
}

/* Parameter data */

bool scsi_expect_reply(struct scsi_command *command, uint32_t allocation)
{
    command->direction = SCSI_DATA_IN;
    command->length = UTIL_MIN(allocation, SCSI_REPLY_MAX);
    return true;
}

void scsi_reply(struct scsi_command *command, const uint8_t *data, size_t length)
{
    command->length = (uint32_t)UTIL_MIN(command->length, length);
    if (command->length)
        memcpy(command->data, data, command->length);
}

bool scsi_expect_list(struct scsi_command *command, uint32_t length)
{
    command->direction = SCSI_DATA_OUT;
    command->length = length;
    return command->offered >= length || scsi_fail(command, SCSI_PARAMETER_LIST_LENGTH);
}

/* REPORT SUPPORTED OPERATION CODES */

/* A command timeouts descriptor that specifies none. */
static size_t put_timeouts(uint8_t *out, bool wanted)
{
    if (wanted)
        out[1] = 10;
    return wanted ? 12 : 0;
}

static size_t list_opcodes(const struct scsi_disk *disk, uint8_t *data, bool timeouts)
{
    size_t length = 4;

    for (size_t i = 0; i < UTIL_COUNT(operations); i++) {
        const struct scsi_operation *operation = &operations[i];
        bool has_action = operation->flags & SCSI_HAS_ACTION;
        uint8_t *out = data + length;

        if (!exists_on(operation, disk))
            continue;
        out[0] = operation->usage[0];
        out[3] = has_action ? operation->usage[1] : 0;
        out[5] = (uint8_t)(timeouts << 1 | has_action);
        out[7] = (uint8_t)scsi_cdb_length(out[0]);
        length += 8 + put_timeouts(out + 8, timeouts);
    }
    wire_put32(data, (uint32_t)length - 4);
    return length;
}

static size_t describe_opcode(const struct scsi_operation *operation, uint8_t *data, bool timeouts)
{
    if (!operation) {
        data[1] = 1; /* not supported */
        return 4;
    }
    data[1] = (uint8_t)(timeouts << 7 | 3); /* supported, as the standard says */
    data[3] = (uint8_t)scsi_cdb_length(operation->usage[0]);
    memcpy(data + 4, operation->usage, data[3]);
    return 4U + data[3] + put_timeouts(data + 4 + data[3], timeouts);
}

static void report_opcodes(struct scsi_command *command)
{
    enum {
        ALL,
        BY_OPCODE,
        BY_ACTION,
        BY_EITHER
    };
    const uint8_t *cdb = command->cdb;
    const struct scsi_operation *any = find(command->disk, cdb[3], -1);
    unsigned option = cdb[2] & 7;
    bool timeouts = cdb[2] & 0x80;
    uint8_t data[SCSI_REPLY_MAX] = {0};

    if (option == ALL) {
        scsi_reply(command, data, list_opcodes(command->disk, data, timeouts));
    } else if (option > BY_EITHER ||
               (any && option == (any->flags & SCSI_HAS_ACTION ? BY_OPCODE : BY_ACTION))) {
        scsi_fail_field(command, 2);
    } else {
        const struct scsi_operation *one = find(command->disk, cdb[3], wire_get16(cdb + 4));

        scsi_reply(command, data, describe_opcode(one, data, timeouts));
    }
}

/* Running commands */

bool scsi_prepare(struct scsi_command *command, struct scsi_nexus *nexus)
{
    const uint8_t *cdb = command->cdb;
    struct scsi_disk *disk =
        command->lun < nexus->target->count ? &nexus->target->disks[command->lun] : NULL;
    const struct scsi_operation *operation = find(disk, cdb[0], cdb[1] & 0x1f);

    command->nexus = nexus;
    command->disk = disk;
    command->operation = operation;
    command->descriptor_sense = disk && disk->descriptor_sense;
    command->direction = SCSI_NO_DATA;
    command->length = 0;
    command->status = SCSI_GOOD;
    command->sense_length = 0;
    command->store_error = 0;
    if (!operation || !(operation->flags & SCSI_ANY_LUN)) {
        enum scsi_sense sense = disk ? take_attention(command) : SCSI_LUN_NOT_SUPPORTED;

        if (sense)
            return scsi_fail(command, sense);
    }
    if (!operation)
        return find(disk, cdb[0], -1) ? scsi_fail_field(command, 1)
                                      : scsi_fail(command, SCSI_INVALID_OPCODE);
    unsigned control = scsi_cdb_length(cdb[0]) - 1;
    if (cdb[control] & NACA)
        return scsi_fail_field(command, control);
    if (operation->flags & SCSI_WRITES && !disk->store.ops.write)
        return scsi_fail(command, SCSI_WRITE_PROTECTED);
    if (operation->flags & SCSI_WRITES && disk->software_protect)
        return scsi_fail(command, SCSI_SOFTWARE_PROTECTED);
    return !operation->prepare || operation->prepare(command);
}

bool scsi_try(struct scsi_command *command)
{
    const struct scsi_operation *operation = command->operation;

    if (!(operation->flags & SCSI_WAITS)) {
        if (operation->execute)
            operation->execute(command);
        return true;
    }
    if (operation->execute != scsi_read || pthread_rwlock_tryrdlock(&command->disk->lock))
        return false;
    bool done = scsi_try_read(command);
    pthread_rwlock_unlock(&command->disk->lock);
    return done;
}

void scsi_execute(struct scsi_command *command)
{
    if (command->operation->flags & SCSI_ATOMIC)
        pthread_rwlock_wrlock(&command->disk->lock);
    else
        pthread_rwlock_rdlock(&command->disk->lock);
    command->operation->execute(command);
    pthread_rwlock_unlock(&command->disk->lock);
}

/* Targets and their disks */

/* FNV-1a of the name, with the LUN as its last byte: the same in every release. */
static uint64_t identify(const char *name, unsigned lun)
{
    uint64_t hash = util_hash(UTIL_HASH_START, name, strlen(name));

    return UINT64_C(3) << 60 | hash >> 12 << 8 | lun; /* NAA 3: locally assigned */
}

const char *scsi_target_add(struct scsi_target *target, const struct scsi_store *store)
{
    uint32_t size = store->block_size;

    if (target->count == SCSI_DISKS_MAX)
        return "a target has at most 256 LUNs";
    if (size < 512 || size > SCSI_GRANULE || size & (size - 1))
        return "the block size must be 512, 1024, 2048 or 4096";
    if (store->size < size)
        return store->size ? "it is smaller than one block" : "it is empty";
    target->disks[target->count] = (struct scsi_disk){
        .store = *store,
        .blocks = store->size / size,
        .identifier = identify(target->name, target->count),
        .lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP,
    };
    target->count++;
    return NULL;
}

int scsi_target_flush(struct scsi_target *target)
{
    int first = 0;

    for (unsigned i = 0; i < target->count; i++) {
        const struct scsi_store *store = &target->disks[i].store;
        int error = store->ops.flush ? store->ops.flush(store->context) : 0;

        first = first ? first : error;
    }
    return first;
}

void scsi_target_close(struct scsi_target *target)
{
    while (target->count) {
        const struct scsi_store *store = &target->disks[--target->count].store;

        if (store->ops.close)
            store->ops.close(store->context);
    }
}

void scsi_nexus_init(struct scsi_nexus *nexus, struct scsi_target *target, uint32_t transfer_limit)
{
    *nexus = (struct scsi_nexus){.target = target};
    nexus->transfer_limit = UTIL_MIN(transfer_limit, SCSI_TRANSFER_MAX);
    for (unsigned i = 0; i < target->count; i++)
        nexus->seen[i] = target->disks[i].events;
}

void scsi_disk_reset(struct scsi_disk *disk)
{
    disk->descriptor_sense = false;
    disk->software_protect = false;
    disk->events.resets++;
}
