/* The common MAD header, and the names of well-known classes, methods and attributes. */
#include <verbena/wire/cm.h>

#include "wire/bytes.h"

enum {
    CLASS_SUBNET = 0x01,
    CLASS_ADMINISTRATION = 0x03,
    CLASS_PERFORMANCE = 0x04,
    CLASS_SUBNET_DIRECTED = 0x81,
};

int verbena_mad_parse(struct verbena_mad *mad, const void *bytes, size_t count)
{
    const uint8_t *at = bytes;

    *mad = (struct verbena_mad){0};
    if (count < VERBENA_MAD_HEADER_SIZE)
        return VERBENA_CUT;
    mad->base_version = at[0];
    mad->management_class = at[1];
    mad->class_version = at[2];
    mad->method = at[3];
    mad->status = wire_get16(at + 4);
    mad->class_specific = wire_get16(at + 6);
    mad->transaction_id = wire_get64(at + 8);
    mad->attribute = wire_get16(at + 16);
    mad->attribute_modifier = wire_get32(at + 20);
    return VERBENA_OK;
}

size_t verbena_mad_build(void *out, const struct verbena_mad *mad)
{
    uint8_t *at = out;

    *at++ = mad->base_version;
    *at++ = mad->management_class;
    *at++ = mad->class_version;
    *at++ = mad->method;
    at = wire_put16(wire_put16(at, mad->status), mad->class_specific);
    at = wire_put64(at, mad->transaction_id);
    at = wire_put16(wire_put16(at, mad->attribute), 0);
    wire_put32(at, mad->attribute_modifier);
    return VERBENA_MAD_HEADER_SIZE;
}

const char *verbena_mad_class_name(const struct verbena_mad *mad)
{
    static const char *const names[] = {
        [CLASS_SUBNET] = "Subn",
        [CLASS_ADMINISTRATION] = "SubnAdm",
        [CLASS_PERFORMANCE] = "Perf",
        [0x05] = "BM",
        [0x06] = "DevMgt",
        [VERBENA_MAD_CLASS_CM] = "CM",
        [0x08] = "SNMP",
        [0x21] = "CC",
    };

    if (mad->management_class == CLASS_SUBNET_DIRECTED)
        return "SubnDirected";
    return WIRE_NAME(names, mad->management_class, NULL);
}

const char *verbena_mad_method_name(const struct verbena_mad *mad)
{
    static const char *const requests[] = {
        [0x01] = "Get",         [0x02] = "Set",      [0x03] = "Send",          [0x05] = "Trap",
        [0x06] = "Report",      [0x12] = "GetTable", [0x13] = "GetTraceTable", [0x14] = "GetMulti",
        [0x07] = "TrapRepress", [0x15] = "Delete",
    };
    static const char *const responses[] = {
        [0x01] = "GetResp",      [0x06] = "ReportResp", [0x12] = "GetTableResp",
        [0x14] = "GetMultiResp", [0x15] = "DeleteResp",
    };

    if (mad->method & 0x80)
        return WIRE_NAME(responses, mad->method & 0x7f, NULL);
    return WIRE_NAME(requests, mad->method, NULL);
}

const char *verbena_mad_attribute_name(const struct verbena_mad *mad)
{
    static const char *const common[] = {NULL, "ClassPortInfo", "Notice", "InformInfo"};
    static const char *const subnet[] = {
        [0x10] = "NodeDescription",
        [0x11] = "NodeInfo",
        [0x12] = "SwitchInfo",
        [0x14] = "GUIDInfo",
        [0x15] = "PortInfo",
        [0x16] = "P_KeyTable",
        [0x17] = "SLtoVLMappingTable",
        [0x18] = "VLArbitrationTable",
        [0x19] = "LinearForwardingTable",
        [0x1b] = "MulticastForwardingTable",
        [0x20] = "SMInfo",
    };
    static const char *const administration[] = {
        [0x11] = "NodeRecord",    [0x12] = "PortInfoRecord", [0x20] = "LinkRecord",
        [0x31] = "ServiceRecord", [0x35] = "PathRecord",     [0x38] = "MCMemberRecord",
    };
    static const char *const performance[] = {
        [0x12] = "PortCounters", [0x1d] = "PortCountersExtended"};

    if (mad->attribute < WIRE_COUNT(common))
        return common[mad->attribute];
    switch (mad->management_class) {
    case CLASS_SUBNET:
    case CLASS_SUBNET_DIRECTED:
        return WIRE_NAME(subnet, mad->attribute, NULL);
    case CLASS_ADMINISTRATION:
        return WIRE_NAME(administration, mad->attribute, NULL);
    case CLASS_PERFORMANCE:
        return WIRE_NAME(performance, mad->attribute, NULL);
    case VERBENA_MAD_CLASS_CM:
        return verbena_cm_type_name(mad->attribute);
    default:
        return NULL;
    }
}
