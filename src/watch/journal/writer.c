/* The journal's memory, totals and lanes. */
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>

#include "common/util/sealed.h"
#include "common/util/sys.h"
#include "watch/journal/internal.h"

enum {
    CALL_TEXT_SIZE = 1024,
};

bool journal_make_ready(void *start, size_t size)
{
    return !util_syscall(SYS_mprotect, (long)start, (long)size, PROT_READ | PROT_WRITE, 0, 0);
}

/*
 * The mapping keeps the open file, and so its lock, until we end or exec, which is how the
 * collector knows. What is not yet used is inaccessible, so that mlockall does not fill it.
 */
int journal_create(struct journal *journal, unsigned wishes)
{
    int file = util_sealed_file("verbena-journal", sizeof(struct journal_layout));

    if (file < 0)
        return file;
    struct journal_layout *memory = util_sealed_map(file, sizeof(*memory), PROT_NONE);
    size_t ready = wishes & JOURNAL_WANT_TIMELINE ? offsetof(struct journal_layout, slots)
                                                  : offsetof(struct journal_layout, blocks);

    if (!memory || flock(file, LOCK_EX) || !journal_make_ready(memory, ready)) {
        if (memory)
            munmap(memory, sizeof(*memory));
        util_close(&file);
        return -ENOMEM;
    }
    madvise(memory, sizeof(*memory), MADV_DONTDUMP);
    memory->header.magic = JOURNAL_MAGIC;
    memory->header.version = JOURNAL_VERSION;
    journal->memory = memory;
    journal->wishes = wishes;
    return file;
}

void journal_forget(struct journal *journal)
{
    UTIL_KEEP_ERRNO;
    size_t used = offsetof(struct journal_layout, slots) + journal->slot_bytes_ready;

    /* Others still point into it. The system call bypasses wrappers, whose locks may be held. */
    if (journal->memory) {
        syscall(SYS_mmap, journal->memory, used, PROT_READ | PROT_WRITE,
                MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0L);
        syscall(SYS_munmap, (char *)journal->memory + used, sizeof(*journal->memory) - used);
    }
    *journal = (struct journal){0};
}

void journal_add(struct journal *journal, enum journal_total total, uint64_t amount)
{
    if (journal->memory)
        __atomic_fetch_add(&journal->memory->header.totals[total], amount, __ATOMIC_RELAXED);
}

/* Returns where a record goes, or NULL. A record never straddles the end of its lane. */
static struct journal_record *reserve(struct journal_layout *memory, enum journal_lane lane,
                                      size_t room, uint64_t *end)
{
    uint64_t position = memory->header.written[lane] & ~UINT64_C(7);
    uint64_t read = __atomic_load_n(&memory->header.read[lane], __ATOMIC_ACQUIRE);
    size_t offset = position % JOURNAL_LANE_SIZE;
    size_t skipped = offset + room > JOURNAL_LANE_SIZE ? JOURNAL_LANE_SIZE - offset : 0;
    char *start = (char *)memory->lanes[lane];

    *end = position + skipped + room;
    if (*end - read > JOURNAL_LANE_SIZE)
        return NULL;
    if (skipped)
        memcpy(start + offset, &(uint32_t){JOURNAL_WRAP}, sizeof(uint32_t));
    return (struct journal_record *)(start + (skipped ? 0 : offset));
}

void journal_write(struct journal *journal, enum journal_lane lane, const void *data, size_t size)
{
    struct journal_layout *memory = journal->memory;
    uint64_t end;

    pthread_mutex_lock(&journal->lock);
    struct journal_record *record = reserve(memory, lane, journal_record_room(size), &end);

    if (record) {
        *record = (struct journal_record){.size = (uint32_t)size};
        memcpy(record->data, data, size);
        __atomic_store_n(&memory->header.written[lane], end, __ATOMIC_RELEASE);
    } else {
        journal_add(journal, JOURNAL_DROPPED + lane, 1);
    }
    pthread_mutex_unlock(&journal->lock);
}

void journal_call(struct journal *journal, uint64_t start, const char *text)
{
    UTIL_KEEP_ERRNO;
    union {
        struct journal_call call;
        char bytes[sizeof(struct journal_call) + CALL_TEXT_SIZE];
    } buffer;
    size_t length = strnlen(text, CALL_TEXT_SIZE - 1);

    if (!journal_wants(journal, JOURNAL_WANT_CALLS))
        return;
    buffer.call.start = start;
    buffer.call.end = util_now();
    buffer.call.thread = (uint32_t)gettid();
    char *copy = buffer.bytes + offsetof(struct journal_call, text);

    memcpy(copy, text, length);
    copy[length] = '\0';
    journal_write(journal, JOURNAL_CALLS, &buffer,
                  offsetof(struct journal_call, text) + length + 1);
}
