#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include "common/util/endpoint.h"
#include "monitor/sources/sources.h"

const char *monitor_qp_type_name(unsigned type)
{
    /* Only the kernel has the first two. */
    static const char *const names[] = {"SMI",
                                        "GSI",
                                        [IBV_QPT_RC] = "RC",
                                        [IBV_QPT_UC] = "UC",
                                        [IBV_QPT_UD] = "UD",
                                        [IBV_QPT_RAW_PACKET] = "RAW_PACKET",
                                        [IBV_QPT_XRC_SEND] = "XRC_INI",
                                        [IBV_QPT_XRC_RECV] = "XRC_TGT"};

    if (type == IBV_QPT_DRIVER)
        return "DRIVER";
    return type < UTIL_COUNT(names) && names[type] ? names[type] : "";
}

const char *monitor_qp_state_name(unsigned state)
{
    static const char *const names[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};

    return state < UTIL_COUNT(names) ? names[state] : "";
}

const char *monitor_port_space_name(unsigned port_space)
{
    switch (port_space) {
    case RDMA_PS_TCP:
        return "TCP";
    case RDMA_PS_UDP:
        return "UDP";
    case RDMA_PS_IB:
        return "IB";
    case RDMA_PS_IPOIB:
        return "IPOIB";
    default:
        return "";
    }
}

void monitor_endpoint_name(char out[MONITOR_NAME], const struct in6_addr *address, uint16_t port)
{
    monitor_copy(out, MONITOR_NAME, port ? util_endpoint_text(address, port).text : "");
}
