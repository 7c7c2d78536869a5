#include "watch/report/json.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/log.h"
#include "common/util/replace.h"

/* The count ends a line. Blanks follow it, so that a larger one can be written in its place. */
struct ending {
    char text[24];
};

static struct ending ending_for(uint64_t count, bool padded)
{
    struct ending ending;
    char number[22];

    snprintf(number, sizeof(number), "%" PRIu64 "}", UTIL_MIN(count, (uint64_t)INT64_MAX));
    snprintf(ending.text, sizeof(ending.text), "%-*s\n", padded ? 20 : 0, number);
    return ending;
}

int report_json_open(struct report_json *json, const char *path)
{
    struct stat status;

    *json = (struct report_json){.stream = true};
    /* The program writes to these too, so they are neither emptied nor written in place. */
    if (!strcmp(path, "-") || util_file_is_at(STDOUT_FILENO, path)) {
        json->fd = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 3);
    } else if (util_file_is_at(STDERR_FILENO, path)) {
        json->fd = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 3);
    } else {
        json->fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOCTTY, 0666);
        json->stream = json->fd >= 0 && !fstat(json->fd, &status) && !S_ISREG(status.st_mode);
    }
    return json->fd < 0 ? -errno : 0;
}

static json_t *stack_json(const struct report_stack *stack)
{
    json_t *frames = json_array();

    for (const struct report_frame *at = stack->frames; at < stack->frames + stack->count; at++)
        json_array_append_new(frames,
                              json_pack("{ss? ss? so? ss? sI}", "function", at->function, "file",
                                        at->file, "line", at->line ? json_integer(at->line) : NULL,
                                        "library", at->library, "offset", (json_int_t)at->offset));
    return json_pack("{ss so}", "what", stack->what, "frames", frames);
}

/* The line up to its count, for the caller to free; or NULL. */
static char *start_of_line(const struct report_finding *finding)
{
    json_t *stacks = json_array();

    for (unsigned i = 0; i < finding->stack_count; i++)
        json_array_append_new(stacks, stack_json(&finding->stacks[i]));
    json_t *object =
        json_pack("{ss ss ss si ss so si}", "rule", finding->rule->name, "severity",
                  rule_severity_name(finding->severity), "text", finding->text, "pid", finding->pid,
                  "program", finding->program, "stacks", stacks, "count", 0);
    char *text = json_dumps(object, 0);

    json_decref(object);
    if (text)
        text[strlen(text) - strlen("0}")] = '\0';
    return text;
}

static bool append(struct report_json *json, const char *start, struct ending ending)
{
    char *line;
    int length = asprintf(&line, "%s%s", start, ending.text);
    int error = length < 0 ? -ENOMEM : util_write_all(json->fd, line, (size_t)length);

    if (length >= 0)
        free(line);
    if (!error) {
        json->size += length;
        return true;
    }
    json->error = -error;
    if (!json->stream)
        (void)!ftruncate(json->fd, json->size); /* leaves no part of a line */
    return false;
}

void report_json_add(struct report_json *json, struct report_json_line *line,
                     const struct report_finding *finding)
{
    *line = (struct report_json_line){.count = 1};
    if (json->fd < 0 || json->error)
        return;
    line->text = start_of_line(finding);
    if (!line->text)
        json->error = ENOMEM;
    if (!line->text || json->stream)
        return;
    off_t count_at = json->size + (off_t)strlen(line->text);
    if (append(json, line->text, ending_for(line->count, true)))
        line->count_at = count_at;
    free(line->text);
    line->text = NULL;
}

void report_json_recount(struct report_json *json, struct report_json_line *line, uint64_t count)
{
    struct ending ending = ending_for(count, true);

    if (line->count_at && count != line->count &&
        pwrite(json->fd, ending.text, strlen(ending.text), line->count_at) < 0)
        json->error = json->error ?: errno;
    line->count = count;
}

void report_json_finish(struct report_json *json, struct report_json_line *line)
{
    if (line->text && !json->error)
        append(json, line->text, ending_for(line->count, false));
    free(line->text);
    *line = (struct report_json_line){0};
}

int report_json_close(struct report_json *json)
{
    if (json->fd >= 0 && close(json->fd))
        json->error = json->error ?: errno;
    json->fd = -1;
    return -json->error;
}
