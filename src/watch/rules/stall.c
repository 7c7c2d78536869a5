#include "watch/rules/stall.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/proc.h"
#include "common/util/sys.h"
#include "watch/findings/suspicion.h"
#include "watch/layer/observer.h"

#define SUSPECT_AFTER (400 * UTIL_MS)
/* After a longer one the process was stopped or starved, and its other threads with it. */
#define LONGEST_TICK (150 * UTIL_MS)
/* A call on a descriptor that does not block is over long before. */
#define BLOCKED_AFTER (50 * UTIL_MS)

static bool has_our_name(uint32_t thread)
{
    char name[16];

    util_read_file(name, sizeof(name), "/proc/self/task/%u/comm", thread);
    return !strncmp(name, "verbena", strlen("verbena"));
}

static bool is_blocked(uint32_t thread)
{
    unsigned long long arguments[4];
    char line[256], *rest;

    util_list_for_each (wait, &watch_waits, struct watch_wait, node)
        if (wait->thread == thread)
            return util_now() - wait->call->began > BLOCKED_AFTER;
    util_read_file(line, sizeof(line), "/proc/self/task/%u/syscall", thread);
    if (!strcmp(line, "-1 0x0 0x0")) /* a main thread that has called pthread_exit */
        return true;
    long number = strtol(line, &rest, 10);
    for (size_t i = 0; i < UTIL_COUNT(arguments); i++)
        arguments[i] = strtoull(rest, &rest, 16);
    return number == SYS_futex && !arguments[3];
}

enum rules_company rules_company_of(uint32_t thread)
{
    _Alignas(struct dirent64) char block[1024];
    int folder = (int)util_syscall(SYS_openat, AT_FDCWD, (long)"/proc/self/task",
                                   O_RDONLY | O_DIRECTORY | O_CLOEXEC, 0, 0);
    enum rules_company company = folder < 0 ? RULES_ACTIVE : RULES_ALONE;
    /* Threads inherit their name, so in the verbena command it tells nothing. */
    bool names_tell = !has_our_name((uint32_t)getpid());

    for (long size;
         company != RULES_ACTIVE &&
         (size = util_syscall(SYS_getdents64, folder, (long)block, sizeof(block), 0, 0)) > 0;) {
        for (long at = 0; at < size && company != RULES_ACTIVE;) {
            const struct dirent64 *entry = (const struct dirent64 *)(block + at);
            uint32_t other = (uint32_t)strtoul(entry->d_name, NULL, 10);

            if (other && other != thread && !(names_tell && has_our_name(other)))
                company = is_blocked(other) ? RULES_BLOCKED : RULES_ACTIVE;
            at += entry->d_reclen;
        }
    }
    util_close(&folder);
    return company;
}

bool rules_is_readable(int descriptor)
{
    struct pollfd ready = {.fd = descriptor, .events = POLLIN};

    return util_syscall(SYS_ppoll, (long)&ready, 1, (long)&(struct timespec){0}, 0, 0) != 0;
}

void rules_stall_withdraw(struct rules_stall *stall, enum rule_id rule)
{
    if (stall->suspicion)
        rules_closing_note(rule, &stall->suspicion, sizeof(stall->suspicion));
    stall->suspicion = 0;
}

enum rules_stage rules_stall_go_on(struct rules_stall *stall, uint32_t thread, uint64_t now,
                                   uint64_t patience)
{
    if (stall->told)
        return RULES_UNDECIDED;
    /* One look proves nothing: the wait may be about to end. */
    uint64_t last = stall->last;

    stall->last = now;
    if (!last)
        return RULES_UNDECIDED;
    stall->lasted += UTIL_MIN(now - last, LONGEST_TICK);
    enum rules_company company = rules_company_of(thread);

    stall->hopeless = company == RULES_ACTIVE ? 0 : stall->hopeless + 1;
    stall->told = true;
    if (company == RULES_ALONE || stall->hopeless > 1)
        return RULES_HOPELESS;
    if (stall->lasted >= patience)
        return RULES_OVERDUE;
    stall->told = false;
    return !stall->suspicion && stall->lasted >= SUSPECT_AFTER ? RULES_SUSPECT : RULES_UNDECIDED;
}

void rules_stall_suspect(struct rules_stall *stall, enum rule_id rule,
                         const struct rules_stack *stack, const char *text)
{
    static uint64_t last;
    struct findings_suspicion note = {.number = ++last};

    snprintf(note.text, sizeof(note.text), "%s", text);
    if (rules_note(rule, stack, &note, sizeof(note)))
        stall->suspicion = note.number;
}

void rules_stall_end(struct rules_stall *stall, enum rule_id rule)
{
    rules_stall_withdraw(stall, rule);
    *stall = (struct rules_stall){0};
}
