#include "vendor.h"

#include <string.h>

int mlx5dv_init_obj(struct mlx5dv_obj *objects, uint64_t which)
{
    return 0;
}

struct ibv_qp *mlx5dv_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                                void *more)
{
    return verbs_get_ctx(context)->create_qp_ex(context, attr);
}

void *mlx5dv_devx_obj_create(struct ibv_context *context, const void *in, size_t in_size, void *out,
                             size_t out_size)
{
    /* The object's number is 0x123456. */
    memcpy((char *)out + 8, "\x00\x12\x34\x56", 4);
    return context;
}
