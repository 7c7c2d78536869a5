#include "inspect/save/output.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/random.h"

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
    return !strcmp(path, "/dev/stdout") || !strncmp(path, "/dev/fd/", 8) ||
           !strncmp(path, "/proc/", 6);
}

static int open_beside(struct inspect_output *output, const char *path, mode_t mode)
{
    if (access(path, W_OK) || !realpath(path, output->path))
        return -1;

    int folder = (int)(strrchr(output->path, '/') - output->path);

    snprintf(output->temporary, sizeof(output->temporary), "%.*s/.verbena-%08x", folder,
             output->path, (unsigned)util_random());
    return open(output->temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
}

bool inspect_output_open(struct inspect_output *output, const char *path, mode_t mode,
                         struct inspect_problem *problem)
{
    bool stream = !strcmp(path, "-") || names_a_descriptor(path);
    struct stat status;

    snprintf(output->path, sizeof(output->path), "%s", path);
    *output->temporary = '\0';
    if (!strcmp(path, "-"))
        output->fd = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
    else if (!stream && !stat(path, &status) && S_ISREG(status.st_mode))
        output->fd = open_beside(output, path, mode);
    else
        output->fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, mode);
    if (output->fd < 0)
        return inspect_fail(problem, "cannot write %s: %s%s", path, strerror(errno),
                            *output->temporary ? " (its replacement is made in its folder)" : "");
    output->regular = !stream && !fstat(output->fd, &status) && S_ISREG(status.st_mode);
    return true;
}

bool inspect_output_commit(struct inspect_output *output, struct inspect_problem *problem)
{
    if (*output->temporary && rename(output->temporary, output->path)) {
        inspect_fail(problem, "cannot replace %s: %s. What was written is in %s", output->path,
                     strerror(errno), output->temporary);
        *output->temporary = '\0';
        return false;
    }
    *output->temporary = '\0';
    return true;
}

int inspect_output_close(struct inspect_output *output)
{
    int error = close(output->fd) ? errno : 0;

    if (*output->temporary)
        unlink(output->temporary);
    output->fd = -1;
    return error;
}
