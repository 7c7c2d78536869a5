/* Which RDMA device a command that makes verbs calls runs on. */
#pragma once

#include "common/config/config.h"

/*
 * Keeps the host's devices if it has any. If it has none, or `ours` is set because a setting was
 * given, starts the command again on Verbena's, as config_relaunch does with `argv`. Call it before
 * any RDMA call, output or input. Returns CLI_DONE, or the status to exit with.
 */
int cli_choose_device(struct config *config, bool ours, char **argv);

/* The same choice, for a command that makes no verbs calls itself. It says if the host has none. */
bool cli_needs_our_device(const struct config *config, bool ours);
