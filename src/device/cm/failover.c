/* ADDR_CHANGE. As in the kernel, it is for a bond that fails over to another MAC address. */
#include "device/cm/internal.h"

void cm_note_interface(struct cm_id *id)
{
    const struct host_address *gid =
        cm_is_wildcard(&id->local.address)
            ? NULL
            : verbs_gid(id->device, (unsigned)verbs_gid_index(id->device, &id->local.address));

    id->bond.ifindex = gid && gid->is_bond ? gid->ifindex : 0;
    if (id->bond.ifindex)
        id->bond.mac = host_link_address(gid->ifindex);
}

void cm_on_failover(void *context, unsigned ifindex)
{
    struct cm *cm = context;
    uint64_t mac = host_link_address(ifindex);

    util_table_for_each (slot, &cm->ids) {
        struct cm_id *id = slot->value;
        struct cm_event event = {
            .type = CM_EVENT_ADDR_CHANGE, .cookie = id->cookie, .handle = id->handle};

        if (id->bond.ifindex == ifindex && id->bond.mac != mac && id->cookie) {
            cm_explain(id, "its bond has failed over to another MAC address");
            cm_queue(id, &event, NULL, NULL);
        }
    }
}
