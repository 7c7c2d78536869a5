/* Shared by the files of src/common/config. */
#pragma once

#include "common/config/config.h"

/* Writes the problem, and returns false. */
bool config_fail(struct config *config, const char *format, ...) UTIL_PRINTF(2, 3);

/* Makes a file name absolute. Returns NULL, or a phrase that says what is wrong. */
const char *config_parse_path(const char *text, char out[PATH_MAX]);

/* Likewise. */
const char *config_parse_address(char *text, struct in6_addr *address);
const char *config_parse_profile(const char *text, const struct profile **profile);
const char *config_parse_name(const char *text, char name[CONFIG_NAME_SIZE]);
const char *config_parse_device_count(const char *text, unsigned *count);
const char *config_add_specs(struct config *config, const char *list);

/* The part of config_check that is about the devices. */
bool config_check_devices(struct config *config);

/* As config_variables, for the settings alone. */
void config_visit_settings(const struct config *config,
                           void (*visit)(const char *name, const char *value, void *context),
                           void *context);
