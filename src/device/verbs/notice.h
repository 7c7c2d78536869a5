/* Telling the rules of `check` what only the device knows. Without them, these do nothing. */
#pragma once

#include "common/notice/notice.h"
#include "device/verbs/objects.h"

static inline const struct notice_listener *verbs_listener(const struct verbs_device *device)
{
    return __atomic_load_n(&device->listener, __ATOMIC_ACQUIRE);
}

/* Whether the rules listen. */
bool verbs_is_checked(void);

/* Fills in the notice's QP and request from `qp` and `wqe`, which may be NULL, and hands it over.
 */
void verbs_tell(const struct verbs_device *device, struct verbs_qp *qp, const struct verbs_wqe *wqe,
                struct notice *notice) UTIL_COLD;

/* The same for a notice that has nothing else but a text. */
void verbs_notice(struct verbs_qp *qp, const struct verbs_wqe *wqe, enum notice_kind kind,
                  const char *format, ...) UTIL_COLD UTIL_PRINTF(4, 5);

/* In the handler of a fault that is about to end the process. */
void verbs_notice_crash(void);

/* The answers of struct notice_device. */
void verbs_listen(const struct notice_listener *listener);
bool verbs_is_worst(void);
struct notice_cq verbs_cq_state(struct ibv_cq *cq);
bool verbs_guard_read(void *to, const void *from, size_t length);
