/* What others need of the rule cq-overflow. Neither function takes a lock. */
#pragma once

#include "watch/layer/objects.h"

/* The completions that outstanding requests have put in the CQ or may yet put there. */
uint32_t rules_cq_owed(const struct watch_cq *cq);

/* Verbena's device had no room for one more completion. */
void rules_cq_overran(struct watch_cq *cq);
