/* File names with %p and %h in them, and the names of programs. */
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "common/config/internal.h"

static bool append(char out[PATH_MAX], size_t *used, const char *text, size_t length)
{
    if (*used + length >= PATH_MAX)
        return false;
    memcpy(out + *used, text, length);
    *used += length;
    out[*used] = '\0';
    return true;
}

/* Absolute, since the programs of a run may change their directory. */
const char *config_parse_path(const char *text, char out[PATH_MAX])
{
    size_t used = 0, length = strlen(text);
    bool fits = true;

    /* What a file with DOS line ends leaves in a variable. */
    if (length && text[length - 1] == '\r')
        length--;
    if (!length)
        return "it is empty";
    if (length == 1 && *text == '-')
        return "name a file, since standard output is the program's";
    if (*text != '/') {
        char *directory = getcwd(NULL, 0);

        if (!directory)
            return "the current directory is gone; give an absolute path";
        for (const char *c = directory; *c && fits; c++)
            fits = *c == '%' ? append(out, &used, "%%", 2) : append(out, &used, c, 1);
        free(directory);
        fits = fits && (used == 1 || append(out, &used, "/", 1));
    }
    return fits && append(out, &used, text, length) ? NULL : "the path is too long";
}

bool config_expand_path(const char *pattern, char out[PATH_MAX])
{
    struct utsname host;
    char pid[16];
    size_t used = 0;
    bool fits = true;

    uname(&host);
    snprintf(pid, sizeof(pid), "%d", getpid());
    out[0] = '\0';
    for (const char *c = pattern; *c && fits; c++) {
        if (c[0] != '%' || !c[1] || !strchr("ph%", c[1])) {
            fits = append(out, &used, c, 1);
            continue;
        }
        c++;
        const char *text = *c == 'p' ? pid : *c == 'h' ? host.nodename : "%";
        fits = append(out, &used, text, strlen(text));
    }
    return fits;
}

bool config_path_has_pid(const char *pattern)
{
    for (const char *c = pattern; (c = strchr(c, '%')) && c[1]; c += 2)
        if (c[1] == 'p')
            return true;
    return false;
}

static bool same_inode(const char *first, const char *second)
{
    struct stat a, b;

    return !stat(first, &a) && !stat(second, &b) && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

/* Where a file that is made under this name will be. realpath gives up on a dangling link. */
static void follow_links(char path[PATH_MAX], char target[PATH_MAX])
{
    ssize_t length;

    for (int hops = 0; hops < MAXSYMLINKS && (length = readlink(path, target, PATH_MAX)) > 0;
         hops++) {
        const char *slash = strrchr(path, '/');
        size_t used = target[0] == '/' || !slash ? 0 : (size_t)(slash + 1 - path);

        if (!append(path, &used, target, (size_t)length))
            return;
    }
}

bool config_same_file(const char *first, const char *second)
{
    /* Not on the stack, which in a program's thread may have 16 KiB. */
    char(*paths)[PATH_MAX] = first[0] && second[0] ? malloc(3 * sizeof(*paths)) : NULL;
    bool same =
        paths && config_expand_path(first, paths[0]) && config_expand_path(second, paths[1]);

    if (same) {
        char *a = paths[0], *b = paths[1];

        follow_links(a, paths[2]);
        follow_links(b, paths[2]);
        /* A file that is yet to be made is known by its name and its folder. */
        same = same_inode(a, b) ||
               (!strcmp(basename(a), basename(b)) && same_inode(dirname(a), dirname(b)));
    }
    free(paths);
    return same;
}

static bool search_path(const char *name, int mode, char path[PATH_MAX])
{
    const char *folders = getenv("PATH") ?: "/bin:/usr/bin";
    struct stat status;

    for (size_t length;; folders += length + 1) {
        length = strcspn(folders, ":");
        if (snprintf(path, PATH_MAX, "%.*s%s%s", (int)length, folders, length ? "/" : "", name) <
                PATH_MAX &&
            !stat(path, &status) && S_ISREG(status.st_mode) && !access(path, mode))
            return true;
        if (!folders[length])
            return false;
    }
}

bool config_find_program(const char *name, char path[PATH_MAX])
{
    if (strchr(name, '/'))
        return snprintf(path, PATH_MAX, "%s", name) < PATH_MAX && !access(path, F_OK);
    return search_path(name, X_OK, path) || search_path(name, F_OK, path);
}
