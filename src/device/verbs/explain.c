/* Names, and the lines that --explain prints about QPs and their requests. */
#include <stdio.h>

#include "common/util/text.h"
#include "device/verbs/internal.h"

enum {
    LINES_PER_QP = 20
};

#define NAME_IN(table, index) \
    ((size_t)(index) < UTIL_COUNT(table) && (table)[index] ? (table)[index] : "unknown")

const char *verbs_wc_status_name(enum ibv_wc_status status)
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

const char *verbs_event_name(enum ibv_event_type event)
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

const char *verbs_state_name(enum ibv_qp_state state)
{
    static const char *const names[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};

    return NAME_IN(names, state);
}

const char *verbs_qp_type_name(enum ibv_qp_type type)
{
    static const char *const names[] = {
        [IBV_QPT_RC] = "RC",
        [IBV_QPT_UC] = "UC",
        [IBV_QPT_UD] = "UD",
        [IBV_QPT_RAW_PACKET] = "raw-packet",
        [IBV_QPT_XRC_SEND] = "XRC send",
        [IBV_QPT_XRC_RECV] = "XRC receive",
    };

    return NAME_IN(names, type);
}

const char *verbs_opcode_name(unsigned opcode)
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
        [VERBS_WR_FLUSH] = "Flush",
        [IBV_WR_ATOMIC_WRITE] = "Atomic Write",
    };

    return NAME_IN(names, opcode);
}

struct verbs_text verbs_text(const char *format, ...)
{
    struct verbs_text out;

    UTIL_FORMAT(out.text, format);
    return out;
}

/* Joins the names of the bits that are set. */
static struct verbs_text bits_text(unsigned bits, const char *prefix, const char *const *names,
                                   size_t count)
{
    struct verbs_text out = {""};

    for (unsigned bit = 0; bit < 32; bit++) {
        const char *separator = out.text[0] ? " | " : "";

        if (!(bits & VERBS_BIT(bit)))
            continue;
        if (bit < count)
            out = verbs_text("%s%s%s%s", out.text, separator, prefix, names[bit]);
        else
            out = verbs_text("%s%s0x%x", out.text, separator, VERBS_BIT(bit));
    }
    return bits ? out : verbs_text("0");
}

struct verbs_text verbs_access_text(unsigned access)
{
    static const char *const names[] = {
        "LOCAL_WRITE", "REMOTE_WRITE", "REMOTE_READ", "REMOTE_ATOMIC", "MW_BIND",
        "ZERO_BASED",  "ON_DEMAND",    "HUGETLB",     "FLUSH_GLOBAL",  "FLUSH_PERSISTENT"};

    return bits_text(access, "IBV_ACCESS_", names, UTIL_COUNT(names));
}

struct verbs_text verbs_mask_text(unsigned mask)
{
    static const char *const names[] = {"STATE",
                                        "CUR_STATE",
                                        "EN_SQD_ASYNC_NOTIFY",
                                        "ACCESS_FLAGS",
                                        "PKEY_INDEX",
                                        "PORT",
                                        "QKEY",
                                        "AV",
                                        "PATH_MTU",
                                        "TIMEOUT",
                                        "RETRY_CNT",
                                        "RNR_RETRY",
                                        "RQ_PSN",
                                        "MAX_QP_RD_ATOMIC",
                                        "ALT_PATH",
                                        "MIN_RNR_TIMER",
                                        "SQ_PSN",
                                        "MAX_DEST_RD_ATOMIC",
                                        "PATH_MIG_STATE",
                                        "CAP",
                                        "DEST_QPN"};

    return bits_text(mask, "IBV_QP_", names, UTIL_COUNT(names));
}

static void UTIL_PRINTF(5, 0)
    request_failed(const struct verbs_qp *qp, const char *what, uint64_t wr_id,
                   enum ibv_wc_status status, const char *format, va_list arguments)
{
    char reason[1024];

    if (!util_explaining)
        return;
    vsnprintf(reason, sizeof(reason), format, arguments);
    util_log_counted("QP 0x%06x: %s %" PRIu64 " failed (%s): %s", qp->ibv.qp_num, what, wr_id,
                     verbs_wc_status_name(status), reason);
}

enum ibv_wc_status verbs_send_failed(const struct verbs_qp *qp, const struct verbs_wqe *wqe,
                                     enum ibv_wc_status status, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    request_failed(qp, verbs_opcode_name(wqe->opcode), wqe->wr_id, status, format, arguments);
    va_end(arguments);
    return status;
}

enum ibv_wc_status verbs_recv_failed(const struct verbs_qp *qp, enum ibv_wc_status status,
                                     const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    request_failed(qp, "receive", qp->recv->wr_id, status, format, arguments);
    va_end(arguments);
    return status;
}

#define MEMORY_GONE "its buffer at 0x%" PRIx64 " was unmapped or protected while it was registered"

enum ibv_wc_status verbs_send_memory_gone(const struct verbs_qp *qp, const struct verbs_wqe *wqe)
{
    return verbs_send_failed(qp, wqe, IBV_WC_LOC_PROT_ERR, MEMORY_GONE, wqe->sge[0].addr);
}

enum ibv_wc_status verbs_recv_memory_gone(const struct verbs_qp *qp)
{
    return verbs_recv_failed(qp, IBV_WC_LOC_PROT_ERR, MEMORY_GONE, qp->recv->sge[0].addr);
}

void verbs_qp_explain(struct verbs_qp *qp, const char *format, ...)
{
    char reason[1024];

    if (!util_explaining || qp->explained >= LINES_PER_QP)
        return;
    UTIL_FORMAT(reason, format);
    if (util_log_counted("QP 0x%06x: %s", qp->ibv.qp_num, reason) &&
        ++qp->explained == LINES_PER_QP)
        util_log("QP 0x%06x: further such lines about this QP are left out", qp->ibv.qp_num);
}
