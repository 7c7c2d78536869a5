/* verbena run: becomes the program, so that signals, terminal and exit status are its own. */
#include "cli/program.h"
#include "cli/settings.h"
#include "common/host/host.h"

static int run_main(int argc, char **argv)
{
    static struct config config;
    int status = cli_read_settings(argc, argv, NULL, &config);

    if (status != CLI_GO_ON)
        return status;
    if (optind == argc)
        return cli_usage("name a program to run");
    if (!config_export(&config))
        return cli_fail("%s", config.problem);
    struct in6_addr wanted[CONFIG_MAX_DEVICES];
    unsigned count = config_addresses(&config, wanted);
    if (host_export_shares(count, wanted))
        return cli_fail("out of memory");
    status = cli_prepare_program(&config, argv + optind);
    return status == CLI_GO_ON ? cli_become_program(argv + optind) : status;
}

CLI_COMMAND(.name = "run", .summary = "Run a program with a software RDMA device", .rank = 10,
            .main = run_main,
            .help =
                "Usage: verbena run [OPTIONS] [--] PROGRAM [ARGUMENT...]\n\n"
                "Run a program, and its children, with Verbena's RDMA devices and no others.\n"
                "Signals, terminal and exit status are the program's.\n\n"
                "Options:\n" CLI_SETTINGS_HELP "\n"
                "Each option is also a variable: VERBENA_TRANSPORT, VERBENA_WIRE=1 and so on.\n\n"
                "Examples:\n"
                "  verbena run -- ibv_devinfo\n"
                "  verbena run -- ib_write_bw &\n"
                "  verbena run -- ib_write_bw localhost\n"
                "  verbena run --devices 2 -- ibv_devices\n"
                "  verbena run --explain --capture test.pcap -- ./my-tests\n");
