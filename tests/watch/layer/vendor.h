/* A mock of libmlx5 and libefa, which works above any device. */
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
struct ibv_mr *mlx5dv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                    uint64_t iova, int fd, int access, int more);
struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                                  void *more, uint32_t size);
