#include <rdma/rdma_cma.h>
#include <string.h>

#include "common/util/endpoint.h"
#include "common/util/names.h"
#include "monitor/sources/sources.h"

static const char *or_empty(const char *name)
{
    return strcmp(name, "unknown") ? name : "";
}

const char *monitor_qp_type_name(unsigned type)
{
    static const char *const kernels[] = {"SMI", "GSI"};

    return type < UTIL_COUNT(kernels) ? kernels[type] : or_empty(util_qp_type_name(type));
}

const char *monitor_qp_state_name(unsigned state)
{
    return or_empty(util_qp_state_name(state));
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
