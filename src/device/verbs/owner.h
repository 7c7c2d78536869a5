/* What the reports of leaked objects leave out. */
#pragma once

#include <infiniband/verbs.h>

/*
 * Marks the PD that librdmacm keeps for the device while it has ids. The program cannot free that
 * one, so it is not the program's leak. This takes the device lock.
 */
void verbs_excuse_pd(struct ibv_pd *pd);
