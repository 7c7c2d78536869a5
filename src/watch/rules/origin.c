#include "watch/rules/origin.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/util/units.h"
#include "watch/layer/observer.h"

WATCH_DECLARE_OBSERVER(origins);

const struct rules_stack *rules_origin(const struct watch_object *object)
{
    return *(const struct rules_stack **)watch_room(&origins, object);
}

struct rules_name rules_name_of(const struct watch_object *object)
{
    static const char *const kinds[WATCH_KINDS] = {
        [WATCH_CONTEXT] = "device context",
        [WATCH_PD] = "PD",
        [WATCH_XRCD] = "XRC domain",
        [WATCH_MW] = "window",
        [WATCH_AH] = "address handle",
        [WATCH_CHANNEL] = "completion channel",
        [WATCH_CQ] = "CQ",
        [WATCH_SRQ] = "SRQ",
        [WATCH_CM_CHANNEL] = "CM event channel",
        [WATCH_CM_ID] = "CM id",
    };
    const struct watch_mr *mr = (const struct watch_mr *)object;
    struct rules_name name;

    if (object->kind == WATCH_QP)
        snprintf(name.text, sizeof(name.text), "QP 0x%06x",
                 ((const struct watch_qp *)object)->number);
    else if (object->kind == WATCH_MR)
        snprintf(name.text, sizeof(name.text), "a region of %.12s at 0x%" PRIxPTR,
                 util_size_text((double)mr->length).text, mr->address);
    else
        snprintf(name.text, sizeof(name.text), "%s %u", kinds[object->kind], object->number);
    return name;
}

static void created(struct watch_object *object)
{
    *(const struct rules_stack **)watch_room(&origins, object) = rules_stack_here();
}

WATCH_OBSERVER(origins) = {
    .order = -1,
    .room = {[0 ... WATCH_KINDS - 1] = sizeof(void *)},
    .created = created,
};
