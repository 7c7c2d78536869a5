/* verbena trace: what a program does with its RDMA device. */
#include "watch/trace/trace.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/program.h"
#include "cli/settings.h"
#include "cli/watched.h"
#include "common/util/log.h"
#include "common/util/text.h"
#include "common/util/units.h"
#include "inspect/save/output.h"

struct output {
    const char *option, *path;
    FILE *file;
};

struct request {
    struct config config;
    struct trace_options options;
    struct output timeline, json;
    bool has_setting;
};

static int take_option(int code, const char *value, void *context)
{
    struct request *request = context;

    if (code == 'c') {
        request->options.calls = true;
    } else if (code == 's') {
        uint64_t size;

        if (!util_text_number(value, UINT64_MAX, &size))
            size = util_parse_size(value);
        request->options.timeline_size = size;
        if (size < TRACE_LEAST_SIZE || size > TRACE_MOST_SIZE)
            return cli_usage("--max-size takes a size from 64K to 1G, not '%s'", value);
    } else {
        struct output *output = code == 'o' ? &request->timeline : &request->json;

        if (!*value || !strncmp(value, "--", 2))
            return cli_usage("%s needs a file's name", output->option);
        output->path = value;
    }
    return CLI_GO_ON;
}

/* As when the name of the file was forgotten, and the program's stands in its place. */
static bool is_program(const char *path)
{
    struct stat status;
    char start[4] = "";

    if (stat(path, &status) || !S_ISREG(status.st_mode) || !(status.st_mode & S_IXUSR))
        return false;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    bool has_start = read(fd, start, sizeof(start)) > 0;

    close(fd);
    return has_start && (!memcmp(start, "\177ELF", 4) || !memcmp(start, "#!", 2));
}

/* The program writes to these too, so they are neither emptied nor replaced. Returns -1 if none. */
static int standard_stream(const char *path)
{
    if (!strcmp(path, "-") || util_file_is_at(STDOUT_FILENO, path))
        return STDOUT_FILENO;
    return util_file_is_at(STDERR_FILENO, path) ? STDERR_FILENO : -1;
}

static int check_output(const struct request *request, const struct output *output, char **words)
{
    const struct output *other = output == &request->json ? &request->timeline : &request->json;

    if (!output->path || standard_stream(output->path) >= 0)
        return CLI_GO_ON;
    if (is_program(output->path))
        return cli_usage("%s: %s is a program; name a file to write", output->option, output->path);
    if ((other->path && config_same_file(output->path, other->path)) ||
        config_same_file(output->path, request->config.capture) ||
        config_same_file(output->path, request->config.log))
        return cli_usage("%s: another option names %s too", output->option, output->path);
    return cli_check_output(output->option, output->path, words);
}

static int open_output(struct output *output)
{
    struct inspect_output file;
    struct inspect_problem problem;

    if (!output->path)
        return CLI_GO_ON;
    int stream = standard_stream(output->path);

    if (stream >= 0)
        file.fd = dup(stream);
    else if (!inspect_output_open(&file, output->path, 0600, &problem) ||
             !inspect_output_commit(&file, &problem))
        return cli_fail("%s: %s", output->option, problem.text);
    /* Above the standard streams, which may be closed. */
    output->file = fdopen(fcntl(file.fd, F_DUPFD_CLOEXEC, 3), "w");
    int error = errno;

    close(file.fd);
    return output->file
               ? CLI_GO_ON
               : cli_fail("%s: cannot write %s: %s", output->option, output->path, strerror(error));
}

static bool close_output(struct output *output)
{
    bool failed = ferror(output->file);

    if (!fclose(output->file) && !failed)
        return true;
    cli_fail("%s: cannot write %s: %s", output->option, output->path, strerror(errno));
    return false;
}

/* Standard error, or the run's log. Each flush is one write, among the program's own. */
static FILE *open_lines(const struct config *config)
{
    static char buffer[1 << 16];
    char path[PATH_MAX];
    FILE *log = config->log[0] && config_expand_path(config->log, path)
                    ? fdopen(open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600), "a")
                    : NULL;

    if (log)
        util_log_to(fileno(log));
    setvbuf(log ?: stderr, buffer, _IOFBF, sizeof(buffer));
    return log ?: stderr;
}

static bool write_timeline(struct trace *trace, struct request *request)
{
    struct trace_timeline_result result = trace_write_timeline(trace, request->timeline.file);

    if (!close_output(&request->timeline))
        return false;
    util_log("wrote %s (%s, %" PRIu64 " request%s), which ui.perfetto.dev opens",
             request->timeline.path, util_size_text((double)result.bytes).text, result.requests,
             result.requests == 1 ? "" : "s");
    if (result.requests_left_out || result.calls_left_out)
        util_log("to stay within %s (--max-size), it leaves out %" PRIu64
                 " requests, from the middle of the longest tracks, and %" PRIu64 " calls",
                 util_size_text((double)request->options.timeline_size).text,
                 result.requests_left_out, result.calls_left_out);
    return true;
}

static int run(struct request *request, char **words)
{
    struct collector collector = {.words = words};

    request->options.lines = open_lines(&request->config);
    struct trace *trace = trace_start(&request->options, &collector);
    int status = cli_watch(&collector);
    bool written = true;

    if (status == CLI_GO_ON) {
        trace_print_summary(trace);
        if (request->json.file) {
            trace_write_json(trace, request->json.file);
            written = close_output(&request->json);
        }
        if (request->timeline.file)
            written &= write_timeline(trace, request);
    }
    trace_free(trace);
    if (status != CLI_GO_ON)
        return status;
    if (collector.status)
        return cli_end_as(collector.status);
    /* A wait status of a signal's number says that the signal was fatal. */
    return written ? cli_end_as(collector.interruption) : CLI_FAILED;
}

static int trace_main(int argc, char **argv)
{
    static struct request request = {.timeline.option = "-o", .json.option = "--json"};
    struct cli_own_options own = {.options = {{"output", required_argument, NULL, 'o'},
                                              {"max-size", required_argument, NULL, 's'},
                                              {"calls", no_argument, NULL, 'c'},
                                              {"json", required_argument, NULL, 'j'}},
                                  .take = take_option,
                                  .context = &request,
                                  .letters = "o:",
                                  .has_setting = &request.has_setting};
    int status = cli_read_settings(argc, argv, &own, &request.config);
    char **words = argv + optind;

    if (status != CLI_GO_ON)
        return status;
    if (optind == argc)
        return cli_usage("name a program to trace%s",
                         request.json.path ? ", after --json and its file" : "");
    if (request.options.timeline_size && !request.timeline.path)
        return cli_usage("--max-size needs -o");
    if (request.timeline.path && !request.options.timeline_size)
        request.options.timeline_size = TRACE_USUAL_SIZE;
    if ((status = check_output(&request, &request.timeline, words)) != CLI_GO_ON ||
        (status = check_output(&request, &request.json, words)) != CLI_GO_ON ||
        (status = cli_prepare_watching(&request.config, request.has_setting, CONFIG_WATCH,
                                       words)) != CLI_GO_ON ||
        (status = open_output(&request.timeline)) != CLI_GO_ON ||
        (status = open_output(&request.json)) != CLI_GO_ON)
        return status;
    return run(&request, words);
}

CLI_COMMAND(
        .name = "trace", .summary = "Watch a program's verbs, on an adapter or on the device",
        .rank = 23, .main = trace_main,
        .help =
            "Usage: verbena trace [-o FILE] [--calls] [OPTIONS] [--] PROGRAM [ARGUMENT...]\n\n"
            "Run a program and its children, and then summarise each connection on standard\n"
            "error. A QP's first failed completion is explained at once. On a host with no RDMA\n"
            "device, or with any option of 'verbena run', Verbena's own is used.\n\n"
            "Options:\n"
            "  -o, --output FILE       Write a timeline, which Perfetto opens.\n"
            "  --max-size SIZE         Keep the timeline within SIZE (default 64M).\n"
            "  --calls                 Print set-up calls and events, as strace does.\n"
            "  --json FILE             Write the summary as JSON too, with every QP.\n\n"
            "Examples:\n"
            "  verbena trace -- ib_write_bw node2\n"
            "  verbena trace --calls -- rping -c -a 10.0.0.2 -C 1\n"
            "  verbena trace -o job.json -- mpirun -n 4 ./job\n");
