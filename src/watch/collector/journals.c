/* The journals that have been handed over, from their arrival to their process's end. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>

#include "common/util/log.h"
#include "common/util/memory.h"
#include "common/util/sealed.h"
#include "common/util/sys.h"
#include "watch/collector/internal.h"

enum {
    MAX_COMPLAINTS = 5,
};

static void complain(struct collector *collector, const char *command, uint32_t pid,
                     const char *problem, const char *detail)
{
    if (++collector->unreadable <= MAX_COMPLAINTS)
        util_log("the record of %s (pid %u) %s%s%s", command, pid, problem, detail,
                 collector->unreadable == MAX_COMPLAINTS ? "; further ones are only counted" : "");
}

static const char *cause_of(int error)
{
    return error == EPERM   ? "it has become another user, whose record only root may read"
           : error == EBUSY ? "it runs under another trace or check"
           : error == EFBIG ? "the limit on the size of files is too low (ulimit -f)"
                            : strerror(error);
}

/* Returns NULL, or what is wrong. */
static const char *open_journal(struct collector_journal *journal, int file)
{
    char path[32];

    snprintf(path, sizeof(path), "/proc/self/fd/%d", file);
    if (fcntl(file, F_GET_SEALS) < 0)
        return "it is no shared memory";
    journal->file = open(path, O_RDWR | O_CLOEXEC);
    if (journal->file < 0)
        return strerror(errno);
    errno = 0;
    struct journal_layout *memory =
        util_sealed_map(journal->file, sizeof(*memory), PROT_READ | PROT_WRITE);

    if (!memory)
        return errno ? strerror(errno) : "it is damaged: its size is wrong";
    if (journal_reader_open(&journal->process.reader, memory))
        return NULL;
    return journal->process.reader.damage;
}

static void free_journal(struct collector_journal *journal)
{
    if (journal->process.reader.memory)
        munmap(journal->process.reader.memory, sizeof(struct journal_layout));
    util_close(&journal->file);
    free(journal);
}

static void take(struct collector_journals *journals, const struct journal_hello *hello,
                 pid_t local_pid, int file)
{
    struct collector *collector = journals->collector;
    struct collector_journal *journal = util_allocate(sizeof(*journal));
    struct collector_process *process = &journal->process;

    journal->collector = collector;
    journal->file = -1;
    const char *wrong = open_journal(journal, file);

    if (wrong) {
        complain(collector, hello->command, hello->pid,
                 process->reader.damage ? "is damaged: " : "cannot be read: ", wrong);
        free_journal(journal);
        return;
    }
    process->number = collector->processes;
    process->pid = hello->pid;
    process->local_pid = local_pid;
    memcpy(process->command, hello->command, sizeof(process->command));
    memcpy(process->host, hello->host, sizeof(process->host));
    *journals->end = journal;
    journals->end = &journal->next;
    journals->count++;
    if (collector->began)
        collector->began(collector->context, process);
}

void collector_add_journal(struct collector_journals *journals, const struct journal_hello *hello,
                           pid_t local_pid, int file)
{
    struct collector *collector = journals->collector;

    collector->processes++;
    if (hello->version != JOURNAL_VERSION)
        complain(collector, hello->command, hello->pid, "is from another release of Verbena: ",
                 "use the command that was installed with the preloaded library");
    else if (hello->error)
        complain(collector, hello->command, hello->pid,
                 "could not be made: ", cause_of(hello->error));
    else
        take(journals, hello, local_pid, file);
    util_close(&file);
}

static void on_record(void *context, enum journal_lane lane, const struct journal_record *record)
{
    struct collector_journal *journal = context;

    journal->collector->record(journal->collector->context, &journal->process, lane, record);
}

static void on_qp(void *context, const struct journal_statistics *qp)
{
    struct collector_journal *journal = context;

    journal->collector->qp(journal->collector->context, &journal->process, qp);
}

static void on_block(void *context, const struct journal_block *block)
{
    struct collector_journal *journal = context;

    journal->collector->block(journal->collector->context, &journal->process, block);
}

static void finish(struct collector_journal *journal, const struct journal_visitor *visitor)
{
    struct collector *collector = journal->collector;
    struct collector_process *process = &journal->process;

    journal_read_rest(&process->reader, visitor);
    if (collector->ended)
        collector->ended(collector->context, process);
    if (process->reader.damage)
        complain(collector, process->command, process->pid,
                 "is damaged, perhaps by a stray write of the program's: ", process->reader.damage);
    free_journal(journal);
}

bool collector_read_journals(struct collector_journals *journals, bool finish_all)
{
    struct collector *collector = journals->collector;
    struct collector_journal **link = &journals->first;
    bool any = false;

    while (*link) {
        struct collector_journal *journal = *link;
        struct journal_visitor visitor = {collector->record ? on_record : NULL,
                                          collector->qp ? on_qp : NULL,
                                          collector->block ? on_block : NULL, journal};
        bool running = flock(journal->file, LOCK_SH | LOCK_NB) && errno == EWOULDBLOCK;

        any |= journal_read(&journal->process.reader, &visitor);
        if (collector->tick)
            collector->tick(collector->context, &journal->process);
        if (running && !finish_all) {
            link = &journal->next;
            continue;
        }
        *link = journal->next;
        journals->count--;
        journal->process.running = running;
        finish(journal, &visitor);
    }
    journals->end = link;
    return any;
}
