/* Finds acknowledged writes that a restart of the target may have lost, so that a flush can fail.
 */
#include <errno.h>
#include <stdlib.h>

#include "storage/iser/initiator/session.h"

struct iser_cache *iser_cache_of(struct verbena_iser_session *session, uint32_t lun)
{
    struct iser_cache *cache = util_table_get(&session->caches, lun);

    if (cache)
        return cache;
    cache = calloc(1, sizeof(*cache));
    if (cache && !util_table_put(&session->caches, lun, cache))
        return cache;
    free(cache);
    return NULL;
}

void iser_caches_forget(struct verbena_iser_session *session)
{
    util_table_for_each (slot, &session->caches)
        free(slot->value);
    util_table_clear(&session->caches);
}

static bool is_cached_write(const uint8_t *cdb)
{
    switch (cdb[0]) {
    case SCSI_WRITE_10:
    case SCSI_WRITE_12:
    case SCSI_WRITE_16:
    case SCSI_COMPARE_AND_WRITE:
    case SCSI_OR_WRITE:
        return !(cdb[1] & SCSI_FUA);
    case SCSI_WRITE_6:
    case SCSI_WRITE_SAME_10:
    case SCSI_WRITE_SAME_16:
    case SCSI_UNMAP:
        return true;
    default:
        return false;
    }
}

static bool flushes_all(const uint8_t *cdb)
{
    return cdb[0] == SCSI_SYNC_CACHE_10 ? !wire_get32(cdb + 2) && !wire_get16(cdb + 7)
                                        : !wire_get64(cdb + 2) && !wire_get32(cdb + 10);
}

static bool writes_through(const struct verbena_iser_command *command)
{
    const struct verbena_iser_lun_info *known =
        util_table_get(&command->session->geometry, scsi_lun_decode(command->bhs + ISCSI_AT_LUN));

    return known && !known->write_cache;
}

/* The first `count` writes are gone, unless they were flushed. */
static void lose(struct iser_cache *cache, uint64_t count)
{
    cache->lost |= count > cache->flushed;
    cache->flushed = UTIL_MAX(cache->flushed, count);
}

int iser_cache_complete(struct verbena_iser_command *command, int result)
{
    const uint8_t *cdb = command->bhs + ISCSI_AT_CDB;
    struct iser_cache *cache = command->cache;

    if (result) {
        uint32_t sense = verbena_iser_sense(command, NULL, NULL);

        if (sense == SCSI_POWER_ON_OR_RESET || sense == SCSI_POWER_ON ||
            sense == SCSI_INTERNAL_RESET) {
            cache->reports_power_on = true;
            lose(cache, command->writes_before);
        }
    } else if (is_cached_write(cdb)) {
        cache->writes += !writes_through(command);
    } else if (cdb[0] == SCSI_SYNC_CACHE_10 || cdb[0] == SCSI_SYNC_CACHE_16) {
        result = cache->lost ? -ESTALE : 0;
        if (flushes_all(cdb)) {
            cache->flushed = UTIL_MAX(cache->flushed, command->writes_before);
            cache->lost = false;
        }
    }
    return result;
}

/* Of a target that reports no power on, we cannot learn whether it restarts before the next login.
 */
void iser_caches_disconnected(struct verbena_iser_session *session)
{
    util_table_for_each (slot, &session->caches) {
        struct iser_cache *cache = slot->value;

        if (!cache->reports_power_on)
            lose(cache, cache->writes);
    }
}
