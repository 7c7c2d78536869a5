/*
 * Stands in for the layer, to give the collector journals that no device could as quickly, or at
 * all: trace_journals MODE [COUNT]
 */
#include <grp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "harness/check.h"
#include "watch/journal/journal.h"

static struct journal journal;

static struct journal_qp open_qp(uint32_t number)
{
    struct journal_qp_info info = {.device = "mock0", .number = number, .type = IBV_QPT_RC};
    struct journal_qp qp;

    info.attributes.ah_attr.dlid = (uint16_t)(1 + number % 100);
    journal_open(&journal);
    journal_qp_open(&journal, &qp, &info);
    return qp;
}

/* A Send of 100 bytes. */
static void send_one(struct journal_qp *qp, uint64_t latency)
{
    uint64_t now = util_now();

    journal_posted(qp, IBV_WR_SEND, 100, 1);
    journal_sent(qp,
                 &(struct journal_request){.posted = now - latency,
                                           .completed = now,
                                           .length = 100,
                                           .opcode = IBV_WR_SEND,
                                           .flags = IBV_SEND_SIGNALED},
                 0);
}

static void use_qps(unsigned long count, bool close_each)
{
    for (uint32_t i = 0; i < count; i++) {
        struct journal_qp qp = open_qp(i + 1);

        send_one(&qp, UTIL_US);
        if (close_each)
            journal_qp_close(&qp);
    }
}

/* All at once, or each after the other has ended. */
static void fork_many(unsigned long count, bool together)
{
    int ready[2], go[2];
    char byte;

    CHECK(!pipe(ready) && !pipe(go));
    for (unsigned long i = 0; i < count; i++) {
        pid_t child = fork();

        CHECK(child >= 0);
        if (!child) {
            close(go[1]);
            use_qps(1, false);
            _exit(together && (write(ready[1], "", 1) != 1 || read(go[0], &byte, 1)));
        }
        CHECK(together ? read(ready[0], &byte, 1) == 1 : wait(NULL) == child);
    }
    close(go[1]);
    while (wait(NULL) > 0)
        continue;
}

static void damage(const char *part)
{
    struct journal_layout *memory = journal.memory;

    if (!strcmp(part, "header")) {
        memset(&memory->header, 0x5a, sizeof(memory->header));
    } else if (!strcmp(part, "record")) {
        memset(memory->lanes[JOURNAL_FAILURES], 0x5a, 64);
        __atomic_store_n(&memory->header.written[JOURNAL_FAILURES], 64, __ATOMIC_RELEASE);
    } else {
        memory->header.slots_used = UINT32_MAX;
    }
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    const char *mode = argv[1];
    unsigned long count = strtoul(argv[2], NULL, 10);

    if (!strcmp(mode, "user"))
        CHECK(!setgroups(0, NULL) && !setgid(count) && !setuid(count));
    if (!strcmp(mode, "name"))
        prctl(PR_SET_NAME, argv[2]);

    if (!strcmp(mode, "together") || !strcmp(mode, "in-turn")) {
        fork_many(count, mode[0] == 't');
    } else if (!strcmp(mode, "qps") || !strcmp(mode, "churn")) {
        use_qps(count, mode[0] == 'c');
    } else if (!strcmp(mode, "latencies")) {
        struct journal_qp qp = open_qp(1);

        for (uint64_t i = 1; i <= count; i++)
            send_one(&qp, i * UTIL_US);
    } else {
        use_qps(1, false);
    }

    if (!strcmp(mode, "damage"))
        damage(argv[2]);
    if (!strcmp(mode, "calls")) {
        printf("pid %d\n", getpid());
        fflush(stdout);
        raise(SIGSTOP);
        for (unsigned long i = 0; i < count; i++) {
            char text[64];

            snprintf(text, sizeof(text), "call(%lu) = 0", i);
            journal_call(&journal, util_now(), text);
        }
        puts("done");
    }
    if (!strcmp(mode, "stays")) {
        printf("pid %d\n", getpid());
        fflush(stdout);
        sleep(60);
    }
    return 0;
}
