/* A device that goes away under its ids. */
#include "device/cm/internal.h"
#include "device/cm/port.h"

/* As the kernel does: the event, and then all that rdma_destroy_id would do for the peer. */
static void remove_id(struct cm_id *id)
{
    if (id->handshake_state)
        id->cm->handshake->destroy(id);
    id->handshake_state = NULL;
    cm_report(id, CM_EVENT_DEVICE_REMOVAL, 0, NULL);
    cm_set_state(id, CM_CLOSED);
    cm_port_release(id);
}

void cm_remove_device(struct cm *cm, const struct verbs_device *device)
{
    util_table_for_each (slot, &cm->ids) {
        struct cm_id *id = slot->value;

        if (id->device == device && id->state != CM_IDLE && cm_has_device(id))
            remove_id(id);
    }
}

bool cm_is_removed(const struct cm_id *id)
{
    return id->state == CM_CLOSED && id->device->faults.health == FAULT_REMOVED;
}
