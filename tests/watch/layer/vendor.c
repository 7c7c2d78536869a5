#include "vendor.h"

#include <stdlib.h>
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

struct ibv_mr *mlx5dv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                    uint64_t iova, int fd, int access, int more)
{
    struct ibv_mr *mr = calloc(1, sizeof(*mr));

    *mr = (struct ibv_mr){pd->context, pd, .length = length, .lkey = (uint32_t)more};
    return mr;
}

struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                                  void *more, uint32_t size)
{
    return verbs_get_ctx(context)->create_qp_ex(context, attr);
}
