/*
 * A run's settings. Each is an environment variable, which is how it reaches the preloaded library,
 * and all but the worst device's are options of `verbena run`. A function that returns false has
 * left the reason, a line for a person, in `problem`.
 */
#pragma once

#include <getopt.h>
#include <limits.h>
#include <netinet/in.h>

#include "common/profile/profile.h"
#include "common/util/base.h"

#define CONFIG_LIBRARY "libverbena-preload.so"
#define CONFIG_WATCH_LIBRARY "libverbena-watch.so"
#define CONFIG_CHECK_LIBRARY "libverbena-check.so"

enum config_transport {
    CONFIG_ROCE,
    CONFIG_IWARP,
};

enum config_port_space {
    CONFIG_UNIFIED,
    CONFIG_SEPARATE,
};

/* What an iWARP initiator offers. */
enum config_mpa {
    CONFIG_MPA_2_RTR,
    CONFIG_MPA_2,
    CONFIG_MPA_1,
};

enum {
    CONFIG_SETTINGS = 16,   /* that are options */
    CONFIG_OPTION = 0x1000, /* getopt_long returns this plus the setting's number */
    CONFIG_NAME_SIZE = 64,
    CONFIG_FAULT_SIZE = 1024,
    CONFIG_MAX_DEVICES = 16,
    CONFIG_SPEC_SIZE = 256,
};

/* One device, as a SPEC of --device describes it. */
struct config_device {
    char name[CONFIG_NAME_SIZE];
    struct in6_addr address;    /* all zero: the host chooses */
    int numa;                   /* or -1 */
    const struct profile *like; /* or NULL */
};

/* A zeroed one holds the defaults. Empty text means that the setting is not given. */
struct config {
    enum config_transport transport;
    enum config_port_space port_space;
    enum config_mpa mpa;
    bool wire, strict, explain, no_crc, no_batching;
    bool worst, scramble;    /* the worst legal device, and whether it scrambles Writes */
    char seed[24];           /* with which it varies the order between QPs, in decimal */
    struct in6_addr address; /* all zero: any */
    char device_name[CONFIG_NAME_SIZE];
    const struct profile *like; /* for the devices whose SPEC names none; or NULL */
    /* --devices or 0, and the SPECs. Read them through config_device_count and config_device. */
    unsigned devices, spec_count;
    struct config_device specs[CONFIG_MAX_DEVICES];
    char spec_text[CONFIG_MAX_DEVICES * CONFIG_SPEC_SIZE]; /* joined by semicolons */
    bool devices_by_option;                                /* which replaces both variables */
    char fault[CONFIG_FAULT_SIZE];                         /* src/device/fault parses it */
    char capture[PATH_MAX], log[PATH_MAX];                 /* absolute, and still with %p and %h */
    char outer_capture[PATH_MAX]; /* that of the run which this process is part of */
    char problem[PATH_MAX + 512];
};

/* Fills in all of `config` from the environment. */
bool config_from_environment(struct config *config);

/* Writes CONFIG_SETTINGS entries for getopt_long, without a terminator. */
void config_options(struct option *options);

/* Sets what getopt_long returned, a `code` from CONFIG_OPTION up. */
bool config_set_option(struct config *config, int code, const char *value);

/* Sets `seed` from the value of --seed. */
bool config_set_seed(struct config *config, const char *value);

/* Refuses settings that make no sense together. */
bool config_check(struct config *config);

unsigned config_device_count(const struct config *config);

/* A device's SPEC, with the defaults and the other options filled in. */
struct config_device config_device(const struct config *config, unsigned index);

/* Writes each device's address, all zero where it has none, and returns their number. */
unsigned config_addresses(const struct config *config, struct in6_addr out[CONFIG_MAX_DEVICES]);

/*
 * Whether a device has the name of that length. It adds devices if that makes it so: verbena3 is
 * the same device in every run that has it.
 */
bool config_include_device(struct config *config, const char *name, size_t length);

/* The first device's name, and its address or NULL. */
const char *config_device_name(const struct config *config);
const struct in6_addr *config_address(const struct config *config);

/* Replaces %p, %h and %% in `capture` or `log`. Returns false if the result is too long. */
bool config_expand_path(const char *pattern, char out[PATH_MAX]);

/* Whether each process gets a file of its own. */
bool config_path_has_pid(const char *pattern);

/* Whether two patterns lead to one file, which need not exist yet. An empty one leads to none. */
bool config_same_file(const char *first, const char *second);

/* The rest is for the verbena command, beside which the library lies. */

/* The preloaded library's path, in a form that LD_PRELOAD can hold. */
bool config_find_library(struct config *config, char library[PATH_MAX]);

/*
 * Calls `visit` for each variable that puts a program on the device: LD_PRELOAD, ASAN_OPTIONS and
 * the settings. A setting at its default comes with the value NULL. What the first two hold already
 * is kept. Nothing is visited after a failure.
 */
bool config_variables(struct config *config,
                      void (*visit)(const char *name, const char *value, void *context),
                      void *context);

/* Puts those variables in our own environment, for the programs that we execute. */
bool config_export(struct config *config);

/* Each has all that the one before it has. */
enum config_layer {
    CONFIG_NO_LAYER,
    CONFIG_WATCH,
    CONFIG_CHECK,
};

/* The layer that LD_PRELOAD holds. */
enum config_layer config_preloaded_layer(void);

/*
 * config_variables with a watch layer in front of the device; a greater one that is there stays.
 * Unless `on_device`, it leaves the device as it is, there or not, and visits no setting.
 */
bool config_layer_variables(struct config *config, enum config_layer layer, bool on_device,
                            void (*visit)(const char *name, const char *value, void *context),
                            void *context);

/* Puts the layer in our own environment. It may come before or after config_export. */
bool config_export_layer(struct config *config, enum config_layer layer);

/* Finds the file that execvp would run, or failing that one of the name that it cannot run. */
bool config_find_program(const char *name, char path[PATH_MAX]);

/* Whether this process was started with the preloaded library. */
bool config_preloaded(void);

/*
 * Starts the running command again, in this process, on the device. `argv` is what the command's
 * main function got, from the command's name on. Call it before any output or input. It returns
 * true at once if the library is there already, and otherwise only after a failure.
 */
bool config_relaunch(struct config *config, char **argv);
