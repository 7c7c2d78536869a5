/* Objects of different devices do not mix. Each check gives 0 or -EINVAL, and needs no lock. */
#pragma once

#include <infiniband/verbs.h>

/* `other` is the context of the object that `what` names, or NULL if the call has none. */
int verbs_check_device(const char *verb, const struct ibv_context *context, const char *what,
                       const struct ibv_context *other);

int verbs_check_qp_device(const struct ibv_context *context,
                          const struct ibv_qp_init_attr_ex *attr);
