#include "inspect/save/output.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

bool inspect_check_output(const struct inspect_source *source, const char *path,
                          struct inspect_problem *problem)
{
    bool standard = !strcmp(path, "-");
    struct stat input, output;

    if (source->live || fstat(source->fd, &input) || S_ISSOCK(input.st_mode) ||
        (standard ? fstat(STDOUT_FILENO, &output) : stat(path, &output)) ||
        input.st_dev != output.st_dev || input.st_ino != output.st_ino)
        return true;
    problem->usage = true;
    return inspect_fail(problem, "%s is the capture that is being read: name another file",
                        standard ? "standard output" : path);
}

/* Such as /dev/stdout, whose opener would be left with the old file if it were replaced. */
static bool names_a_descriptor(const char *path)
{
    return !strncmp(path, "/dev/std", 8) || !strncmp(path, "/dev/fd/", 8) ||
           !strncmp(path, "/proc/", 6);
}

static int open_beside(struct util_replacement *replacement, const char *path, mode_t mode,
                       const struct stat *old)
{
    if (old->st_gid != getegid()) /* our group could read the old file only as others could */
        mode &= ~S_IRWXG | old->st_mode << 3;
    if ((replacement->old = open(path, O_WRONLY | O_CLOEXEC)) < 0)
        return -1;

    int fd = util_replacement_open(replacement, path, mode);

    errno = -fd;
    return fd < 0 ? -1 : fd;
}

bool inspect_output_open(struct inspect_output *output, const char *path, mode_t mode,
                         struct inspect_problem *problem)
{
    struct util_replacement *replacement = &output->replacement;
    bool stream = !strcmp(path, "-") || names_a_descriptor(path);
    struct stat status;

    *replacement = (struct util_replacement){.old = -1};
    snprintf(replacement->final, sizeof(replacement->final), "%s", path);
    if (!strcmp(path, "-"))
        output->fd = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
    else if (!stream && !stat(path, &status) && S_ISREG(status.st_mode))
        output->fd = open_beside(replacement, path, mode, &status);
    else
        output->fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, mode);
    if (output->fd < 0) {
        inspect_fail(problem, "cannot write %s: %s%s", path, strerror(errno),
                     replacement->old >= 0 ? " (its replacement is made in its folder)" : "");
        util_replacement_close(replacement);
        return false;
    }
    output->regular = !stream && !fstat(output->fd, &status) && S_ISREG(status.st_mode);
    return true;
}

bool inspect_output_commit(struct inspect_output *output, struct inspect_problem *problem)
{
    struct util_replacement *replacement = &output->replacement;
    int error = *replacement->temporary ? util_replacement_rename(replacement) : 0;

    if (error)
        inspect_fail(problem, "cannot replace %s: %s. What was written is in %s",
                     replacement->final, strerror(-error), replacement->temporary);
    *replacement->temporary = '\0';
    util_replacement_close(replacement); /* which frees the old file's space */
    return !error;
}

int inspect_output_close(struct inspect_output *output)
{
    int error = close(output->fd) ? errno : 0;

    util_replacement_close(&output->replacement);
    output->fd = -1;
    return error;
}
