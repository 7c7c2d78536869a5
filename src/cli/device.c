#include "cli/device.h"

#include <infiniband/verbs.h>

#include "cli/settings.h"
#include "common/util/log.h"

static bool host_has_device(void)
{
    int count = 0;
    struct ibv_device **devices = ibv_get_device_list(&count);

    if (devices)
        ibv_free_device_list(devices);
    return devices && count > 0;
}

bool cli_needs_our_device(const struct config *config, bool ours)
{
    if (ours || config_preloaded())
        return true;
    if (host_has_device())
        return false;
    util_log("this host has no RDMA device, so Verbena's own is used (%s, %s)",
             config_device_name(config), config->transport == CONFIG_IWARP ? "iWARP" : "RoCEv2");
    return true;
}

int cli_choose_device(struct config *config, bool ours, char **argv)
{
    int status = ours ? cli_prepare_run(config) : CLI_GO_ON;

    if (status != CLI_GO_ON)
        return status;
    /* The preloaded library reads its settings at the first RDMA call, which is yet to come. */
    if (config_preloaded())
        return !ours || config_export(config) ? CLI_DONE : cli_fail("%s", config->problem);
    if (!cli_needs_our_device(config, ours))
        return CLI_DONE;
    config_relaunch(config, argv);
    return cli_fail("%s", config->problem);
}
