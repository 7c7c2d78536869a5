/* Puts the parts together, when the program first asks for RDMA. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/config/config.h"
#include "common/host/host.h"
#include "common/host/user.h"
#include "common/util/sys.h"
#include "device/broker/client.h"
#include "device/capture/capture.h"
#include "device/engine/engine.h"
#include "device/fault/fault.h"
#include "device/iwarp/iwarp.h"
#include "device/preload/preload.h"
#include "device/preload/rdma_cm.h"
#include "device/preload/tree.h"
#include "device/preload/watch.h"
#include "device/roce/roce.h"
#include "device/sniffer/sniffer.h"
#include "device/verbs/verbs.h"

static struct config config;
static struct engine engine;
static int log_fd = -1;
static _Atomic pid_t started_in;

static bool read_settings(struct fault_spec *faults)
{
    struct fault_problem problem;

    if (!config_from_environment(&config) || !config_check(&config)) {
        util_log("%s", config.problem);
        return false;
    }
    if (config.fault[0] &&
        !fault_parse(config.fault, config.transport == CONFIG_IWARP, faults, &problem)) {
        util_log("VERBENA_FAULT: %s", problem.text);
        return false;
    }
    return true;
}

static bool share_host(struct host_list *lists[])
{
    struct in6_addr wanted[CONFIG_MAX_DEVICES];
    unsigned count = config_addresses(&config, wanted);

    for (unsigned i = 0; i < count; i++) {
        if (!IN6_IS_ADDR_UNSPECIFIED(&wanted[i]) && !host_has_address(&wanted[i])) {
            util_log("%s: no interface that is up has the address %s",
                     util_address_equal(&wanted[i], &config.address) ? "VERBENA_ADDRESS"
                                                                     : "VERBENA_DEVICE",
                     util_address_text(&wanted[i]).text);
            return false;
        }
    }
    if (host_share_out(count, wanted, lists) == 0)
        return true;
    util_log("there is no memory for the devices");
    return false;
}

static void choose_transport(struct verbs_setup *setup)
{
    if (config.transport == CONFIG_IWARP) {
        setup->transport = &iwarp_transport;
        return;
    }
    setup->transport = &roce_transport;
    setup->raw_transport = &sniffer_transport;
}

static int attach_transport(struct verbs_device *device)
{
    if (config.transport == CONFIG_IWARP)
        return iwarp_attach(device, &(struct iwarp_settings){
                                        .crc = !config.no_crc,
                                        .revision = config.mpa == CONFIG_MPA_1 ? 1 : 2,
                                        .rtr = config.mpa == CONFIG_MPA_2_RTR,
                                    });
    int error =
        broker_attach(device, !IN6_IS_ADDR_UNSPECIFIED(&config.address))
            ?: roce_attach(device, &(struct roce_settings){
                                       .wire = config.wire || config.capture[0] || config.fault[0],
                                       .unbatched = config.no_batching,
                                   });

    if (!error)
        sniffer_attach(device);
    return error;
}

/* In the child of a fork, which may close every descriptor and use the numbers for its own files.
 */
static void close_log(void)
{
    util_log_to(STDERR_FILENO);
    util_close(&log_fd);
}

static void on_fork(struct engine_hooks *hooks UTIL_UNUSED)
{
    close_log();
    capture_forget();
}

static void on_exit_of_process(struct engine_hooks *hooks UTIL_UNUSED)
{
    capture_finish();
}

static void describe(struct ibv_device *device, unsigned index)
{
    snprintf(device->dev_name, sizeof(device->dev_name), "uverbs%u", index);
    snprintf(device->dev_path, sizeof(device->dev_path), PRELOAD_TREE_VERBS_CLASS "/uverbs%u",
             index);
    snprintf(device->ibdev_path, sizeof(device->ibdev_path), PRELOAD_TREE_CLASS "/%s",
             config_device(&config, index).name);
}

static bool add_device(unsigned index, struct host_list *addresses, const struct fault_spec *faults)
{
    struct config_device spec = config_device(&config, index);
    struct verbs_setup setup = {
        .name = spec.name,
        .engine = &engine,
        .addresses = addresses,
        .keeps_local =
            config_device_count(&config) == 1 && util_address_equal(&spec.address, &config.address),
        .profile = spec.like,
        .faults = faults,
        .strict = config.strict,
        .worst = {config.worst, config.scramble, config.seed[0], strtoull(config.seed, NULL, 10)},
    };

    choose_transport(&setup);
    struct verbs_device *device = verbs_add_device(&setup);
    if (!device || attach_transport(device))
        return false;
    describe(&device->ibv, index);
    return true;
}

static void configure(void)
{
    static struct engine_hooks hooks = {.forked = on_fork, .exiting = on_exit_of_process};
    struct host_list *lists[CONFIG_MAX_DEVICES];
    struct fault_spec faults = {0};

    if (!read_settings(&faults) || !share_host(lists))
        return;
    preload_watch_regions();
    util_explaining = config.explain;
    engine_init(&engine, NULL);
    engine_add_hooks(&engine, &hooks); /* first, so that the capture ends after all else */
    for (unsigned i = 0; i < config_device_count(&config); i++) {
        if (!add_device(i, lists[i], &faults)) {
            util_log("there is no memory for the devices");
            verbs_devices = NULL;
            return;
        }
    }
    preload_rdma_cm_configure(&(struct preload_rdma_cm_settings){
        .iwarp = config.transport == CONFIG_IWARP,
        .separate_ports = config.port_space == CONFIG_SEPARATE,
    });
}

const struct config *preload_settings(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int saved = errno;

    pthread_once(&once, configure);
    errno = saved;
    return verbs_devices ? &config : NULL;
}

static const char *open_log(const char *path)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOCTTY, 0600);

    if (fd < 0)
        return strerror(errno);
    const char *wrong = host_make_private(fd, path);
    if (wrong) {
        util_close(&fd);
        return wrong;
    }
    close_log();
    util_log_to(fd);
    log_fd = fd;
    return NULL;
}

static int open_output(const char *what, const char *pattern,
                       const char *(*open_file)(const char *))
{
    if (!pattern[0])
        return 0;
    char *path = malloc(PATH_MAX);
    if (!path)
        return -ENOMEM;
    const char *wrong = config_expand_path(pattern, path) ? open_file(path) : "it is too long";
    if (wrong)
        util_log("cannot write the %s %s: %s", what, path, wrong);
    free(path);
    return wrong ? -EIO : 0;
}

int preload_start(void)
{
    int error = 0;

    if (preload_started())
        return 0;
    if (!preload_settings())
        return -EINVAL;
    engine_enter(&engine);
    if (!preload_started()) {
        error = open_output("log", config.log, open_log)
                    ?: open_output("capture", config.capture, capture_open);
        if (!error)
            started_in = getpid();
    }
    engine_leave(&engine);
    return error;
}

bool preload_started(void)
{
    return started_in && started_in == getpid();
}
