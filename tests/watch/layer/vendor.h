/* A mock of libmlx5, which works above any device. */
#pragma once

#include <infiniband/verbs.h>

struct mlx5dv_obj {
    struct {
        void *in, *out;
    } qp, cq, srq;
};

enum {
    MLX5DV_OBJ_QP = 1,
    MLX5DV_OBJ_CQ = 2,
};

int mlx5dv_init_obj(struct mlx5dv_obj *objects, uint64_t which);
struct ibv_qp *mlx5dv_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                                void *more);
void *mlx5dv_devx_obj_create(struct ibv_context *context, const void *in, size_t in_size, void *out,
                             size_t out_size);
