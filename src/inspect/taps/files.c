#include "inspect/taps/files.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/text.h"

#define HEAD_MAX (4 << 20)

bool inspect_file_open(struct inspect_file *file, const char *path, struct inspect_problem *problem)
{
    struct stat status;

    *file = (struct inspect_file){.path = path, .spool = -1};
    if (!(file->source = inspect_open_file(path, problem)))
        return false;

    const char *name = file->source->name;
    size_t size = 4 * strlen(name) + 1;

    file->name = util_text_printable(util_allocate(size), size, name, strlen(name));
    file->link = file->source->link;
    file->is_pipe = !strcmp(path, "-") || stat(path, &status) || !S_ISREG(status.st_mode);
    return true;
}

void inspect_file_close(struct inspect_file *file)
{
    if (file->source)
        file->source->close(file->source);
    if (file->spool >= 0)
        close(file->spool);
    free(file->head);
    free(file->name);
}

void inspect_file_keep(struct inspect_file *file, const struct inspect_record *record)
{
    size_t size = sizeof(*record) + record->captured;

    if (file->head_overflowed || file->head_size + size > HEAD_MAX) {
        file->head_overflowed = true;
        return;
    }
    if (!file->head)
        file->head = util_resize(NULL, HEAD_MAX, 1);
    memcpy(file->head + file->head_size, record, sizeof(*record));
    memcpy(file->head + file->head_size + sizeof(*record), record->bytes, record->captured);
    file->head_size += size;
}

static bool write_record(void *stream, const struct inspect_record *record)
{
    fwrite(record, sizeof(*record), 1, stream);
    fwrite(record->bytes, 1, record->captured, stream);
    return !ferror(stream);
}

bool inspect_file_spool(struct inspect_file *file, struct inspect_problem *problem)
{
    const char *folder = getenv("TMPDIR");
    char path[PATH_MAX];

    folder = folder && *folder ? folder : "/tmp";
    snprintf(path, sizeof(path), "%s/verbena-XXXXXX", folder);
    if ((file->spool = mkostemp(path, O_CLOEXEC)) >= 0)
        unlink(path);

    FILE *stream = file->spool < 0 ? NULL : fdopen(dup(file->spool), "w");

    if (stream) {
        if (file->head_size)
            fwrite(file->head, 1, file->head_size, stream);

        bool whole = inspect_source_run(file->source, write_record, stream, true, problem);
        bool failed = ferror(stream);

        file->partial = file->source->cut;
        if (!fclose(stream) && !failed)
            return whole;
    }
    return inspect_fail(problem,
                        "cannot keep a copy of %s in %s: %s. Several taps are read twice: give a "
                        "file instead of a pipe, or set TMPDIR",
                        file->name, folder, strerror(errno));
}

struct spool {
    struct inspect_source source;
    FILE *stream;
    uint8_t *bytes;
    size_t capacity;
};

/* A spool is short only if writing it failed, which has been reported. */
static enum inspect_read read_spool(struct inspect_source *source, struct inspect_record *record,
                                    struct inspect_problem *problem)
{
    struct spool *spool = (struct spool *)source;

    (void)problem;
    if (!spool->stream || fread(record, sizeof(*record), 1, spool->stream) != 1)
        return INSPECT_READ_END;
    if (record->captured >= spool->capacity)
        spool->bytes = util_resize(spool->bytes, spool->capacity = record->captured + 1UL, 1);
    record->bytes = spool->bytes;
    return fread(spool->bytes, 1, record->captured, spool->stream) == record->captured
               ? INSPECT_READ_RECORD
               : INSPECT_READ_END;
}

static void close_spool(struct inspect_source *source)
{
    struct spool *spool = (struct spool *)source;

    if (spool->stream)
        fclose(spool->stream);
    free(spool->bytes);
    free(spool);
}

struct inspect_source *inspect_file_reopen(const struct inspect_file *file,
                                           struct inspect_problem *problem)
{
    if (!file->is_pipe)
        return inspect_open_file(file->path, problem);

    struct spool *spool = util_allocate(sizeof(*spool));
    char path[32];

    spool->source = (struct inspect_source){
        .read = read_spool, .close = close_spool, .link = file->link, .fd = -1};
    /* Unlike dup, this gives each reader a position of its own. */
    snprintf(path, sizeof(path), "/proc/self/fd/%d", file->spool);
    if (file->spool < 0 || (spool->stream = fopen(path, "re")))
        return &spool->source;
    inspect_fail(problem, "cannot read the copy of %s: %s", file->name, strerror(errno));
    free(spool);
    return NULL;
}
