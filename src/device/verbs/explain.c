/* Names, and the lines that --explain prints about QPs and their requests. */
#include <stdio.h>

#include "common/util/names.h"
#include "common/util/text.h"
#include "device/verbs/internal.h"

enum {
    LINES_PER_QP = 20
};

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
                     util_wc_status_name(status), reason);
}

enum ibv_wc_status verbs_send_failed(const struct verbs_qp *qp, const struct verbs_wqe *wqe,
                                     enum ibv_wc_status status, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    request_failed(qp, util_opcode_name(wqe->opcode), wqe->wr_id, status, format, arguments);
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
