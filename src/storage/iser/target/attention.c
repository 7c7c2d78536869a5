/*
 * Remembers which initiator ports have had the power-on unit attention. To an initiator it means
 * that unflushed writes may be gone, so one that only lost its connection must not get it again.
 * Whatever is in doubt, or has been forgotten, is reported again.
 */
#include <string.h>

#include "common/util/hash.h"
#include "storage/iser/target/target.h"

static uint64_t port_id(const struct iser_login *login)
{
    uint64_t hash = util_hash(UTIL_HASH_START, login->isid, sizeof(login->isid));

    return util_hash(hash, login->initiator_name, strlen(login->initiator_name));
}

static struct iser_initiator_port *find(struct verbena_iser_target *target, uint64_t id)
{
    for (size_t i = 0; i < UTIL_COUNT(target->ports); i++)
        if (target->ports[i].id == id)
            return &target->ports[i];
    return NULL;
}

void iser_attention_restore(struct iser_connection *connection)
{
    const struct iser_initiator_port *known = find(connection->target, port_id(&connection->login));

    connection->port =
        known ? *known : (struct iser_initiator_port){.id = port_id(&connection->login)};
    for (unsigned lun = 0; lun < SCSI_DISKS_MAX; lun++)
        connection->nexus.power_on_reported[lun] =
            connection->port.reported[lun / 8] >> lun % 8 & 1;
}

void iser_attention_sent(struct iser_connection *connection, uint32_t lun)
{
    connection->port.reported[lun / 8] |= 1U << lun % 8;
    connection->attention_unacknowledged = true;
    connection->attention_stat_sn = connection->stat_sn;
}

void iser_attention_acknowledge(struct iser_connection *connection, uint32_t exp_stat_sn)
{
    struct verbena_iser_target *target = connection->target;

    if (!connection->attention_unacknowledged ||
        !iser_before(connection->attention_stat_sn, exp_stat_sn))
        return;
    struct iser_initiator_port *port = find(target, connection->port.id);
    if (!port)
        port = &target->ports[target->next_port++ % UTIL_COUNT(target->ports)];
    *port = connection->port;
    connection->attention_unacknowledged = false;
}
