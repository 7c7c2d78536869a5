/* What the iser commands share. */
#pragma once

#include <verbena/iser.h>

#include "cli/cli.h"
#include "config/config.h"
#include "iser/chap.h"

enum iser_cli_option {
    ISER_CLI_IQN = 256,
    ISER_CLI_LISTEN,
    ISER_CLI_READ_ONLY,
    ISER_CLI_BLOCK_SIZE,
    ISER_CLI_CHAP_USER,
    ISER_CLI_CHAP_FILE,
    ISER_CLI_TARGET_USER,
    ISER_CLI_TARGET_FILE,
    ISER_CLI_INITIATOR_NAME,
    ISER_CLI_TIMEOUT,
    ISER_CLI_QUIET,
    ISER_CLI_END,
};

struct iser_cli {
    char **argv; /* from "iser" on */
    char **operands;
    int operand_count;
    const char *values[ISER_CLI_END - ISER_CLI_IQN]; /* NULL if not given; "" for a flag */
    struct config config;
    bool device_wanted; /* one of the options of `verbena run` was given */
};

static inline const char *iser_cli_value(const struct iser_cli *cli, enum iser_cli_option option)
{
    return cli->values[option - ISER_CLI_IQN];
}

/* These return an exit status, having said what failed. */

/* Makes sure that there is an RDMA device. It may start the command again, on Verbena's. */
int iser_cli_device(struct iser_cli *cli);

/*
 * Sets the CHAP users and secrets from the options, or else from the variables whose names start
 * with `prefix`.
 */
int iser_cli_credentials(const struct iser_cli *cli, const char *prefix,
                         struct iser_credentials *chap);

int iser_cli_serve(struct iser_cli *cli);
int iser_cli_ls(struct iser_cli *cli);
int iser_cli_info(struct iser_cli *cli);
int iser_cli_copy(struct iser_cli *cli);

/* Calls `handler` at SIGINT, SIGTERM and SIGHUP. A second signal ends the process. */
void iser_cli_on_signals(void (*handler)(int number));
