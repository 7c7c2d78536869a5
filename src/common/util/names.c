#include "common/util/names.h"

#include <infiniband/verbs.h>

#include "common/util/base.h"

enum {
    WR_FLUSH = 14 /* IBV_WR_FLUSH, which older headers lack */
};

#define NAME_IN(table, index) \
    ((size_t)(index) < UTIL_COUNT(table) && (table)[index] ? (table)[index] : "unknown")

const char *util_wc_status_name(unsigned status)
{
    static const char *const names[] = {
        [IBV_WC_SUCCESS] = "success",
        [IBV_WC_LOC_LEN_ERR] = "local length error",
        [IBV_WC_LOC_QP_OP_ERR] = "local QP operation error",
        [IBV_WC_LOC_EEC_OP_ERR] = "local EE context operation error",
        [IBV_WC_LOC_PROT_ERR] = "local protection error",
        [IBV_WC_WR_FLUSH_ERR] = "Work Request Flushed Error",
        [IBV_WC_MW_BIND_ERR] = "memory management operation error",
        [IBV_WC_BAD_RESP_ERR] = "bad response error",
        [IBV_WC_LOC_ACCESS_ERR] = "local access error",
        [IBV_WC_REM_INV_REQ_ERR] = "remote invalid request error",
        [IBV_WC_REM_ACCESS_ERR] = "remote access error",
        [IBV_WC_REM_OP_ERR] = "remote operation error",
        [IBV_WC_RETRY_EXC_ERR] = "transport retry counter exceeded",
        [IBV_WC_RNR_RETRY_EXC_ERR] = "RNR retry counter exceeded",
        [IBV_WC_LOC_RDD_VIOL_ERR] = "local RDD violation error",
        [IBV_WC_REM_INV_RD_REQ_ERR] = "remote invalid RD request",
        [IBV_WC_REM_ABORT_ERR] = "aborted error",
        [IBV_WC_INV_EECN_ERR] = "invalid EE context number",
        [IBV_WC_INV_EEC_STATE_ERR] = "invalid EE context state",
        [IBV_WC_FATAL_ERR] = "fatal error",
        [IBV_WC_RESP_TIMEOUT_ERR] = "response timeout error",
        [IBV_WC_GENERAL_ERR] = "general error",
        [IBV_WC_TM_ERR] = "TM error",
        [IBV_WC_TM_RNDV_INCOMPLETE] = "TM software rendezvous",
    };

    return NAME_IN(names, status);
}

const char *util_event_name(unsigned event)
{
    static const char *const names[] = {
        [IBV_EVENT_CQ_ERR] = "CQ error",
        [IBV_EVENT_QP_FATAL] = "local work queue catastrophic error",
        [IBV_EVENT_QP_REQ_ERR] = "invalid request local work queue error",
        [IBV_EVENT_QP_ACCESS_ERR] = "local access violation work queue error",
        [IBV_EVENT_COMM_EST] = "communication established",
        [IBV_EVENT_SQ_DRAINED] = "send queue drained",
        [IBV_EVENT_PATH_MIG] = "path migrated",
        [IBV_EVENT_PATH_MIG_ERR] = "path migration request error",
        [IBV_EVENT_DEVICE_FATAL] = "local catastrophic error",
        [IBV_EVENT_PORT_ACTIVE] = "port active",
        [IBV_EVENT_PORT_ERR] = "port error",
        [IBV_EVENT_LID_CHANGE] = "LID change",
        [IBV_EVENT_PKEY_CHANGE] = "P_Key change",
        [IBV_EVENT_SM_CHANGE] = "SM change",
        [IBV_EVENT_SRQ_ERR] = "SRQ catastrophic error",
        [IBV_EVENT_SRQ_LIMIT_REACHED] = "SRQ limit reached",
        [IBV_EVENT_QP_LAST_WQE_REACHED] = "last WQE reached",
        [IBV_EVENT_CLIENT_REREGISTER] = "client reregistration",
        [IBV_EVENT_GID_CHANGE] = "GID table change",
        [IBV_EVENT_WQ_FATAL] = "WQ fatal",
    };

    return NAME_IN(names, event);
}

const char *util_qp_state_name(unsigned state)
{
    static const char *const names[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};

    return NAME_IN(names, state);
}

const char *util_qp_type_name(unsigned type)
{
    static const char *const names[] = {
        [IBV_QPT_RC] = "RC",
        [IBV_QPT_UC] = "UC",
        [IBV_QPT_UD] = "UD",
        [IBV_QPT_RAW_PACKET] = "RAW_PACKET",
        [IBV_QPT_XRC_SEND] = "XRC_INI",
        [IBV_QPT_XRC_RECV] = "XRC_TGT",
    };

    return type == IBV_QPT_DRIVER ? "DRIVER" : NAME_IN(names, type);
}

const char *util_opcode_name(unsigned opcode)
{
    static const char *const names[] = {
        [IBV_WR_RDMA_WRITE] = "RDMA Write",
        [IBV_WR_RDMA_WRITE_WITH_IMM] = "RDMA Write with immediate",
        [IBV_WR_SEND] = "send",
        [IBV_WR_SEND_WITH_IMM] = "send with immediate",
        [IBV_WR_RDMA_READ] = "RDMA Read",
        [IBV_WR_ATOMIC_CMP_AND_SWP] = "compare-and-swap",
        [IBV_WR_ATOMIC_FETCH_AND_ADD] = "fetch-and-add",
        [IBV_WR_LOCAL_INV] = "local invalidate",
        [IBV_WR_BIND_MW] = "window bind",
        [IBV_WR_SEND_WITH_INV] = "send with invalidate",
        [IBV_WR_TSO] = "TSO",
        [WR_FLUSH] = "Flush",
        [IBV_WR_ATOMIC_WRITE] = "Atomic Write",
    };

    return NAME_IN(names, opcode);
}
