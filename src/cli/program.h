/* Becoming the user's program. `words` is its name and arguments. */
#pragma once

#include "common/config/config.h"

/* Makes the run's files ready, if the program exists. Returns CLI_GO_ON or an exit status. */
int cli_prepare_program(const struct config *config, char **words);

/* Returns only after saying why it cannot be run, with the status that a shell would give. */
int cli_become_program(char **words);
