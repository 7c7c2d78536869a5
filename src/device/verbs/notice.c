#include "device/verbs/notice.h"

#include <signal.h>

#include "common/util/sys.h"
#include "common/util/text.h"
#include "device/verbs/internal.h"

enum {
    MOST_OF_A_KIND = 16
};

static uint32_t index_of(const struct verbs_sq *sq, const struct verbs_wqe *wqe)
{
    uint32_t slot = (uint32_t)((size_t)((const char *)wqe - sq->slots) / sq->stride);

    return sq->done + ((slot - sq->done) & sq->mask);
}

void verbs_tell(const struct verbs_device *device, struct verbs_qp *qp, const struct verbs_wqe *wqe,
                struct notice *notice)
{
    const struct notice_listener *listener = verbs_listener(device);
    UTIL_KEEP_ERRNO;

    if (!listener || (qp && qp->notices[notice->kind] >= MOST_OF_A_KIND))
        return;
    /* A QP with no send queue only stands for one of another process: see forward.c. */
    if (qp && qp->sq) {
        qp->notices[notice->kind]++;
        notice->qp = &qp->ibv;
        notice->has_request = wqe;
        notice->request = wqe ? index_of(qp->sq, wqe) : 0;
    }
    listener->notice(notice);
}

void verbs_notice(struct verbs_qp *qp, const struct verbs_wqe *wqe, enum notice_kind kind,
                  const char *format, ...)
{
    struct verbs_text line;

    if (!verbs_listener(qp->device) || qp->notices[kind] >= MOST_OF_A_KIND)
        return;
    UTIL_FORMAT(line.text, format);
    verbs_tell(qp->device, qp, wqe, &(struct notice){.kind = kind, .text = line.text});
}

bool verbs_is_checked(void)
{
    return verbs_devices && verbs_listener(verbs_devices);
}

void verbs_notice_crash(void)
{
    stack_t stack = {0};

    /* A stack for signals may be too small for a report. */
    if (verbs_is_checked() && !util_syscall(SYS_sigaltstack, 0, (long)&stack, 0, 0, 0) &&
        !(stack.ss_flags & SS_ONSTACK))
        verbs_tell(verbs_devices, NULL, NULL, &(struct notice){.kind = NOTICE_CRASH});
}

void verbs_listen(const struct notice_listener *listener)
{
    for (struct verbs_device *device = verbs_devices; device; device = device->next)
        __atomic_store_n(&device->listener, listener, __ATOMIC_RELEASE);
}

bool verbs_is_worst(void)
{
    return verbs_devices && verbs_devices->worst.on;
}
