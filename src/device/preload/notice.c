/* The one private export, by which the rules of `check` find the device. */
#include "device/verbs/notice.h"
#include "device/preload/preload.h"

PRELOAD_EXPORT const struct notice_device NOTICE_DEVICE = {
    .listen = verbs_listen,
    .is_worst = verbs_is_worst,
    .cq = verbs_cq_state,
    .read = verbs_guard_read,
};
