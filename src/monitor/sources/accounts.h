/*
 * Totals of programs by device, peer, command and job, which keep what ended programs counted.
 * A zeroed `monitor_accounts` is empty.
 */
#pragma once

#include "monitor/sources/sources.h"

enum monitor_account_kind {
    MONITOR_BY_DEVICE,
    MONITOR_BY_PEER,
    MONITOR_BY_COMMAND,
    MONITOR_BY_JOB,
    MONITOR_ACCOUNT_KINDS
};

struct monitor_account {
    enum monitor_account_kind kind;
    const struct monitor_account *device;
    uint64_t key;
    uint64_t credited_at; /* by util_now */
    char name[MONITOR_NAME];
    struct monitor_workload workload; /* of a job */
    struct monitor_balance {
        bool used;
        struct counters_set ended, living;
        struct counters_set shown; /* a QP that is being destroyed is briefly in no sum */
    } of[COUNTERS_ORIGINS];
    /* For a device of Verbena's: */
    struct in6_addr address;
    unsigned mtu, processes, qps;
    bool down;
};

struct monitor_accounts {
    struct util_table index;
    struct monitor_account **list;
    size_t count;
    unsigned used[MONITOR_ACCOUNT_KINDS];
};

/* Past a limit, which bounds the labels of the metrics, each gives the account "other". */
struct monitor_account *monitor_account_get(struct monitor_accounts *accounts,
                                            enum monitor_account_kind kind,
                                            const struct monitor_account *device, const char *name);
struct monitor_account *monitor_job_account_get(struct monitor_accounts *accounts,
                                                const struct monitor_account *device,
                                                const struct monitor_workload *workload);

/* Adds for good if the program has ended, and else until the next monitor_accounts_begin. */
void monitor_account_credit(struct monitor_account *account, enum counters_origin origin,
                            const struct counters_set *amount, bool ended);

/* A reading begins, credits every living program, and shows the accounts. */
void monitor_accounts_begin(struct monitor_accounts *accounts);
void monitor_accounts_show(struct monitor_accounts *accounts,
                           const struct monitor_reading *reading);
void monitor_accounts_clear(struct monitor_accounts *accounts);
