/* What `trace` and `check` share: running a program under a watch layer. */
#pragma once

#include "common/config/config.h"
#include "watch/collector/collector.h"

/*
 * Puts the layer in the environment, and the device too if cli_needs_our_device says so, and makes
 * the run's files ready. It refuses a program that cannot be run, so open outputs after it. Returns
 * CLI_GO_ON or an exit status.
 */
int cli_prepare_watching(struct config *config, bool ours, enum config_layer layer, char **words);

/*
 * Runs collector->words to their end, and says so if no process used RDMA, or why the layer could
 * not get into the program. Returns CLI_GO_ON if the program was started, or else an exit status.
 */
int cli_watch(struct collector *collector);
