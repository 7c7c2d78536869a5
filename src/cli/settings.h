/* What the commands that take a run's settings share. */
#pragma once

#include "cli/cli.h"
#include "common/config/config.h"

/* The help for the settings. */
#define CLI_SETTINGS_HELP                                                                          \
    "  --transport roce|iwarp  The wire protocol (default roce, which is RoCEv2).\n"               \
    "  --wire                  Send real packets even between processes of one host.\n"            \
    "  --capture FILE          Record what the run sends and receives. Implies --wire.\n"          \
    "  --fault SPEC            Spoil the run. Implies --wire. Any of loss=1%, dup=1%,\n"           \
    "                          reorder=1%, corrupt=1%, ecn=1%, delay=2ms, seed=7, drop=5,\n"       \
    "                          drop=ack:2, fail=ibv_reg_mr:3:EFAULT, down=5s+2s, qp-error=5s,\n"   \
    "                          gid-change=5s, fatal=5s and remove=5s, joined by commas.\n"         \
    "                          After one, @DEVICE or @qp:2 (the second QP) limits it.\n"           \
    "  --strict                Forgive no mistake that adapters fail.\n"                           \
    "  --explain               Say why each call or work request failed.\n"                        \
    "  --log FILE              Add Verbena's own lines to FILE instead of standard error.\n"       \
    "                          In both file names, %p is the pid and %h the host.\n"               \
    "  --port-space unified|separate\n"                                                            \
    "                          Whether RDMA's ports are TCP's and UDP's too (default unified).\n"  \
    "  --address ADDR          Use only this local address.\n"                                     \
    "  --device-name NAME      The device's name (default verbena0).\n"                            \
    "  --devices N             Give N devices, up to 16: one for each interface, then loopback.\n" \
    "  --device SPEC           Describe the next device: name=mlx5_0,address=10.0.0.1,numa=1.\n"   \
    "  --like PROFILE          Have an adapter's limits, features and GID table: connectx-6,\n"    \
    "                          bnxt, e810 or rxe.\n"                                               \
    "  --no-batching           RoCE: hand the kernel one packet at a time.\n"                      \
    "  --no-crc                iWARP: do not ask for MPA's CRC.\n"                                 \
    "  --mpa 1|2|2-rtr         iWARP: the MPA revision to offer (default 2-rtr: 2, with the\n"     \
    "                          ready-to-receive message).\n"

enum {
    CLI_GO_ON = -1,
    CLI_OWN_OPTIONS = 8,
};

/* A command's own options, beside the settings and --help. */
struct cli_own_options {
    struct option options[CLI_OWN_OPTIONS];
    /* Gets an option's `val` and its argument. Returns CLI_GO_ON or an exit status. */
    int (*take)(int code, const char *value, void *context);
    void *context;
    const char *letters; /* short options as getopt has them, such as "o:"; or NULL */
    bool *has_setting;   /* set if a setting is among the options; or NULL */
};

/*
 * Reads the settings from the environment and then from the options, up to the first other word,
 * where it leaves optind. `own` may be NULL. Returns CLI_GO_ON, or the status to exit with.
 */
int cli_read_settings(int argc, char **argv, const struct cli_own_options *own,
                      struct config *config);

/* For a command that parses its own options: refuses settings that make no sense. Likewise. */
int cli_check_settings(struct config *config);

/* Checks the settings against this host and makes their files ready. Likewise. */
int cli_prepare_run(const struct config *config);
