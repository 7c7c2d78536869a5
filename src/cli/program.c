#include "cli/program.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/settings.h"

enum {
    CANNOT_EXECUTE = 126,
    NOT_FOUND = 127,
};

static int cannot_run(const char *program, int error)
{
    char path[PATH_MAX];
    bool exists = config_find_program(program, path);

    if (error != ENOENT && (exists || error != EACCES))
        cli_fail("cannot run %s: %s", program, strerror(error));
    else if (exists)
        cli_fail("cannot run %s: the interpreter that it names is missing", program);
    else if (strchr(program, '=') && !strchr(program, ' '))
        cli_fail("%s: no such program; to set a variable, put it before 'verbena run'", program);
    else if (strchr(program, ' '))
        cli_fail("%s: no such program; give the program and its arguments as separate words",
                 program);
    else
        cli_fail("%s: %s", program, strchr(program, '/') ? strerror(error) : "command not found");
    /* A folder in PATH that we may not search does not make a missing program a forbidden one. */
    return error == ENOENT || (!exists && !strchr(program, '/')) ? NOT_FOUND : CANNOT_EXECUTE;
}

static bool is_file(const char *path, const struct stat *file)
{
    struct stat status;

    return !stat(path, &status) && status.st_dev == file->st_dev && status.st_ino == file->st_ino;
}

int cli_check_output(const char *option, const char *path, char **words)
{
    char program[PATH_MAX];
    struct stat file;

    if (!config_find_program(words[0], program) || stat(path, &file) || !S_ISREG(file.st_mode) ||
        !file.st_size)
        return CLI_GO_ON;
    bool is_input = is_file(program, &file) || is_file("/dev/stdin", &file);
    for (char **word = words + 1; *word && !is_input; word++) {
        const char *equals = strchr(*word, '=');

        /* A run inside this one may name the same output. */
        if (strcmp(word[-1], option) != 0 && strncmp(*word, option, strlen(option)) != 0)
            is_input = is_file(*word, &file) || (equals && is_file(equals + 1, &file));
    }
    if (is_input)
        return cli_usage("%s: %s is also an input of the program; name another file", option, path);
    return CLI_GO_ON;
}

static int check_output(const char *option, const char *pattern, char **words)
{
    char path[PATH_MAX];

    return config_expand_path(pattern, path) ? cli_check_output(option, path, words) : CLI_GO_ON;
}

int cli_prepare_program(const struct config *config, char **words)
{
    char program[PATH_MAX];

    /* A mistyped program must not cost the previous capture. */
    if (!config_find_program(words[0], program) || access(program, X_OK))
        return CLI_GO_ON;
    int status = check_output("--log", config->log, words);

    /* The capture of a run around this one is left as it is. */
    if (status == CLI_GO_ON && strcmp(config->capture, config->outer_capture) != 0)
        status = check_output("--capture", config->capture, words);
    return status == CLI_GO_ON ? cli_prepare_run(config) : status;
}

int cli_become_program(char **words)
{
    execvp(words[0], words);
    return cannot_run(words[0], errno);
}

int cli_end_as(int status)
{
    sigset_t fatal;

    if (WIFEXITED(status))
        return WEXITSTATUS(status);
    prctl(PR_SET_DUMPABLE, 0);
    signal(WTERMSIG(status), SIG_DFL);
    sigemptyset(&fatal);
    sigaddset(&fatal, WTERMSIG(status));
    sigprocmask(SIG_UNBLOCK, &fatal, NULL);
    raise(WTERMSIG(status));
    return 128 + WTERMSIG(status);
}
