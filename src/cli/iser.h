/* What the iser commands share. */
#pragma once

#include <verbena/iser.h>

#include "cli/cli.h"
#include "common/config/config.h"
#include "storage/iser/chap.h"

enum cli_iser_option {
    CLI_ISER_IQN = 256,
    CLI_ISER_LISTEN,
    CLI_ISER_READ_ONLY,
    CLI_ISER_BLOCK_SIZE,
    CLI_ISER_CHAP_USER,
    CLI_ISER_CHAP_FILE,
    CLI_ISER_TARGET_USER,
    CLI_ISER_TARGET_FILE,
    CLI_ISER_INITIATOR_NAME,
    CLI_ISER_TIMEOUT,
    CLI_ISER_QUIET,
    CLI_ISER_END,
};

struct cli_iser {
    char **argv; /* from "iser" on */
    char **operands;
    int operand_count;
    const char *values[CLI_ISER_END - CLI_ISER_IQN]; /* NULL if not given; "" for a flag */
    struct config config;
    bool device_wanted; /* one of the options of `verbena run` was given */
};

static inline const char *cli_iser_value(const struct cli_iser *cli, enum cli_iser_option option)
{
    return cli->values[option - CLI_ISER_IQN];
}

/* These return an exit status, having said what failed. */

/* Makes sure that there is an RDMA device. It may start the command again, on Verbena's. */
int cli_iser_device(struct cli_iser *cli);

/*
 * Sets the CHAP users and secrets from the options, or else from the variables whose names start
 * with `prefix`.
 */
int cli_iser_credentials(const struct cli_iser *cli, const char *prefix,
                         struct iser_credentials *chap);

/*
 * Before the command starts again: moves secrets that were read from files, which may be pipes,
 * into those variables. Only our own user and root can read a process's environment.
 */
int cli_iser_keep_credentials(struct cli_iser *cli, const char *prefix,
                              const struct iser_credentials *chap);

int cli_iser_serve(struct cli_iser *cli);
int cli_iser_ls(struct cli_iser *cli);
int cli_iser_info(struct cli_iser *cli);
int cli_iser_copy(struct cli_iser *cli);

/* Calls `handler` at SIGINT, SIGTERM and SIGHUP. With `once`, a second one ends the process. */
void cli_iser_on_signals(void (*handler)(int number), bool once);
