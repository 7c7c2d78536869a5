/* Admitting only our own user and root, on this host. */
#pragma once

#include <verbena/iser.h>

/*
 * Makes the target deny every other login, and any whose user it cannot learn. Only Verbena's own
 * device shows the user of an iSER connection, by the sockets that carry it.
 */
void iser_target_admit_only_owner(struct verbena_iser_target *target, bool on_own_device);
