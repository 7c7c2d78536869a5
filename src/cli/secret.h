/* Secrets that a user keeps in files. */
#pragma once

#include <stddef.h>

/*
 * Reads a file's one line, without a byte order mark, empty lines or blanks at its end. `secret`
 * has room for 2 * `longest` bytes. Returns CLI_DONE or, having said why but never what it read,
 * CLI_FAILED.
 */
int cli_read_secret(const char *path, char *secret, size_t longest);
