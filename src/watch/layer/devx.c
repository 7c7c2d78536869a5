/*
 * DEVX, with which a program makes QPs by the adapter's own commands. The layer sees nothing of
 * them but their numbers. They are no objects, and are only shown, so that nobody takes them for
 * idle.
 */
#include "common/util/sys.h"
#include "common/util/table.h"
#include "watch/layer/counters.h"
#include "watch/layer/snapshot.h"

/* The commands that make something to post to. Each answer has the number in bytes 9 to 11. */
enum {
    CREATE_QP = 0x500,
    CREATE_DCT = 0x710,
    CREATE_SQ = 0x904,
    NUMBER_AT = 9,
};

/* Under watch.lock, by the program's pointer. */
static struct util_table shown;

static void show(struct ibv_context *context, void *handle, uint32_t number, const char *function)
{
    UTIL_KEEP_ERRNO;
    UTIL_HOLD_CANCELLATION;
    struct watch_qp *qp = watch_new(WATCH_QP, handle, context);
    WATCH_HOLD(&watch.lock);

    if (!qp)
        return;
    if (util_table_put(&shown, (uintptr_t)handle, qp)) {
        watch_discard(&qp->object);
        return;
    }
    qp->number = number;
    qp->type = IBV_QPT_DRIVER;
    qp->state = IBV_QPS_UNKNOWN;
    qp->unseen = function;
    watch_counters_add(&qp->object);
    watch_snapshot_add(&qp->object);
}

static void hide(void *handle)
{
    UTIL_KEEP_ERRNO;
    WATCH_HOLD(&watch.lock);
    struct watch_object *object = util_table_remove(&shown, (uintptr_t)handle);

    if (!object)
        return;
    watch_counters_remove(object);
    watch_snapshot_remove(object);
    watch_discard(object);
}

void watch_forget_devx(void)
{
    util_table_for_each (slot, &shown)
        watch_discard(slot->value);
    util_table_clear(&shown);
}

WATCH_UNDECLARED(void *, mlx5dv_devx_obj_create, struct ibv_context *context, const uint8_t *in,
                 size_t in_size, uint8_t *out, size_t out_size)
{
    WATCH_REAL(mlx5dv_devx_obj_create, NULL);
    void *handle = real(context, in, in_size, out, out_size);
    unsigned command = handle && in_size >= 2 ? (unsigned)in[0] << 8 | in[1] : 0;

    if (command != CREATE_QP && command != CREATE_DCT && command != CREATE_SQ)
        return handle;
    watch_mark_unseen(NULL, __func__);
    if (out_size >= NUMBER_AT + 3)
        show(context, handle,
             (uint32_t)out[NUMBER_AT] << 16 | (uint32_t)out[NUMBER_AT + 1] << 8 |
                 out[NUMBER_AT + 2],
             __func__);
    return handle;
}

/* First, since another thread may get the same pointer as soon as the real one returns. */
WATCH_UNDECLARED(int, mlx5dv_devx_obj_destroy, void *handle)
{
    WATCH_REAL(mlx5dv_devx_obj_destroy, ENOSYS);

    hide(handle);
    return real(handle);
}
