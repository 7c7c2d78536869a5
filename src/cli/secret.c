#include "cli/secret.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "cli/cli.h"

int cli_read_secret(const char *path, char *secret, size_t longest)
{
    FILE *file = fopen(path, "re");

    if (!file)
        return cli_fail("cannot read the secret in %s: %s", path, strerror(errno));
    size_t length = fread(secret, 1, 2 * longest - 1, file);
    int error = ferror(file) ? errno : 0;
    fclose(file);
    if (error)
        return cli_fail("cannot read the secret in %s: %s", path, strerror(error));
    if (length >= 3 && !memcmp(secret, "\xef\xbb\xbf", 3)) {
        length -= 3;
        memmove(secret, secret + 3, length);
    }
    while (length && isspace((unsigned char)secret[length - 1]))
        length--;
    secret[length] = '\0';
    size_t blank_lines = strspn(secret, "\r\n");
    length -= blank_lines;
    memmove(secret, secret + blank_lines, length + 1);
    if (!length || length > longest || strcspn(secret, "\r\n") != length)
        return cli_fail("%s must hold the secret alone: one line of UTF-8, of 1 to %zu bytes", path,
                        longest);
    return CLI_DONE;
}
