/* Becoming the user's program. `words` is its name and arguments. */
#pragma once

#include "common/config/config.h"

/* Makes the run's files ready, if the program exists. Returns CLI_GO_ON or an exit status. */
int cli_prepare_program(const struct config *config, char **words);

/* Returns only after saying why it cannot be run, with the status that a shell would give. */
int cli_become_program(char **words);

/*
 * Refuses an output that holds something, and is the program, its input or one of its arguments.
 * Returns CLI_GO_ON or an exit status.
 */
int cli_check_output(const char *option, const char *path, char **words);

/* Ends as a child with this status from waitpid did, but leaves the core file to it. */
int cli_end_as(int status);
