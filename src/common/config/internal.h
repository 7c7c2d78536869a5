/* Shared by the files of src/common/config. */
#pragma once

#include "common/config/config.h"

/* Writes the problem, and returns false. */
bool config_fail(struct config *config, const char *format, ...) UTIL_PRINTF(2, 3);

/* Makes a file name absolute. Returns NULL, or a phrase that says what is wrong. */
const char *config_parse_path(const char *text, char out[PATH_MAX]);

/* As config_variables, for the settings alone. */
void config_visit_settings(const struct config *config,
                           void (*visit)(const char *name, const char *value, void *context),
                           void *context);
