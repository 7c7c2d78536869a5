/* The run's devices: --devices and the SPECs of --device. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "common/config/internal.h"
#include "common/util/endpoint.h"
#include "common/util/text.h"

enum {
    MAX_NUMA_NODE = 1023,
};

#define TOO_MANY "a run has at most 16 devices"
_Static_assert(CONFIG_MAX_DEVICES == 16, "the messages give the limit");

/* Each parser returns NULL, or a phrase that says what is wrong. */

static const char *take_name(char *text, struct config_device *device)
{
    return config_parse_name(text, device->name);
}

static const char *take_address(char *text, struct config_device *device)
{
    return config_parse_address(text, &device->address);
}

static const char *take_numa(char *text, struct config_device *device)
{
    uint64_t node = 0;
    bool none = !strcmp(text, "-1");

    if (!none && !util_text_number(text, MAX_NUMA_NODE, &node))
        return "numa is a node from 0 to 1023, or -1 for none";
    device->numa = none ? -1 : (int)node;
    return NULL;
}

const char *config_parse_profile(const char *text, const struct profile **profile)
{
    *profile = profile_find(text);
    return *profile ? NULL : "there is no such profile; use " PROFILE_NAMES;
}

static const char *take_like(char *text, struct config_device *device)
{
    return config_parse_profile(text, &device->like);
}

static const struct key {
    const char *name;
    const char *(*take)(char *text, struct config_device *device);
} keys[] = {
    {"name", take_name},
    {"address", take_address},
    {"like", take_like},
    {"numa", take_numa},
};

#define SPEC_FORM \
    "a SPEC is any of name=NAME, address=ADDR, like=PROFILE and numa=NODE, joined by commas"

static char *trim(char *text)
{
    size_t length = strlen(text);

    while (length && isspace((unsigned char)text[length - 1]))
        text[--length] = '\0';
    while (isspace((unsigned char)*text))
        text++;
    return text;
}

static const char *parse_spec(char *text, struct config_device *device)
{
    unsigned given = 0;

    *device = (struct config_device){.numa = -1};
    for (char *value; (value = strsep(&text, ","));) {
        const char *name = trim(strsep(&value, "="));
        unsigned key = 0;

        if (!*name && !value)
            continue;
        while (key < UTIL_COUNT(keys) && strcasecmp(name, keys[key].name) != 0)
            key++;
        if (key == UTIL_COUNT(keys) || !value || strchr(value, '='))
            return SPEC_FORM;
        if (given & 1U << key)
            return "a key stands twice; give each device a --device of its own";
        given |= 1U << key;
        value = trim(value);
        const char *wrong = *value ? keys[key].take(value, device) : "a key has no value";
        if (wrong)
            return wrong;
    }
    return given ? NULL : SPEC_FORM;
}

const char *config_add_specs(struct config *config, const char *list)
{
    unsigned before = config->spec_count;

    for (size_t length; *(list += strspn(list, "; \t\r\n")); list += length) {
        char copy[CONFIG_SPEC_SIZE];
        size_t used = strlen(config->spec_text);

        length = strcspn(list, ";");
        if (config->spec_count == CONFIG_MAX_DEVICES)
            return TOO_MANY;
        if (length >= sizeof(copy))
            return "a SPEC is longer than 255 bytes";
        snprintf(copy, sizeof(copy), "%.*s", (int)length, list);
        snprintf(config->spec_text + used, sizeof(config->spec_text) - used, "%s%s",
                 used ? ";" : "", trim(copy));
        const char *wrong = parse_spec(copy, &config->specs[config->spec_count++]);
        if (wrong)
            return wrong;
    }
    return config->spec_count == before ? "it is empty" : NULL;
}

const char *config_parse_device_count(const char *text, unsigned *count)
{
    uint64_t number;

    if (!util_text_number(text, CONFIG_MAX_DEVICES, &number) || !number)
        return "give a number from 1 to 16: " TOO_MANY;
    *count = (unsigned)number;
    return NULL;
}

unsigned config_device_count(const struct config *config)
{
    return config->devices ?: config->spec_count ?: 1;
}

const char *config_device_name(const struct config *config)
{
    if (config->spec_count && config->specs[0].name[0])
        return config->specs[0].name;
    return config->device_name[0] ? config->device_name : "verbena0";
}

const struct in6_addr *config_address(const struct config *config)
{
    if (config->spec_count && !IN6_IS_ADDR_UNSPECIFIED(&config->specs[0].address))
        return &config->specs[0].address;
    return IN6_IS_ADDR_UNSPECIFIED(&config->address) ? NULL : &config->address;
}

struct config_device config_device(const struct config *config, unsigned index)
{
    struct config_device device =
        index < config->spec_count ? config->specs[index] : (struct config_device){.numa = -1};

    if (!index)
        snprintf(device.name, sizeof(device.name), "%s", config_device_name(config));
    else if (!device.name[0])
        snprintf(device.name, sizeof(device.name), "verbena%u", index);
    if (!index && config_address(config))
        device.address = *config_address(config);
    device.like = device.like ?: config->like;
    return device;
}

unsigned config_addresses(const struct config *config, struct in6_addr out[CONFIG_MAX_DEVICES])
{
    unsigned count = config_device_count(config);

    for (unsigned i = 0; i < count; i++)
        out[i] = config_device(config, i).address;
    return count;
}

bool config_include_device(struct config *config, const char *name, size_t length)
{
    for (unsigned i = 0; i < CONFIG_MAX_DEVICES; i++) {
        struct config_device device = config_device(config, i);

        if (strlen(device.name) != length || strncmp(device.name, name, length) != 0)
            continue;
        if (i >= config_device_count(config))
            config->devices = i + 1;
        return true;
    }
    return false;
}

static bool check_pair(struct config *config, unsigned first, unsigned second)
{
    struct config_device a = config_device(config, first), b = config_device(config, second);

    if (!strcmp(a.name, b.name))
        return config_fail(config, "--device: two devices have the name %s", a.name);
    if (!IN6_IS_ADDR_UNSPECIFIED(&a.address) && util_address_equal(&a.address, &b.address))
        return config_fail(config, "--device: %s and %s both have the address %s", a.name, b.name,
                           util_address_text(&a.address).text);
    return true;
}

bool config_check_devices(struct config *config)
{
    unsigned count = config_device_count(config);

    if (count < config->spec_count)
        return config_fail(config, "--devices is %u, and --device describes %u", count,
                           config->spec_count);
    if (config->device_name[0] && strcmp(config->device_name, config_device_name(config)) != 0)
        return config_fail(config, "--device-name calls the first device %s, and --device %s",
                           config->device_name, config_device_name(config));
    if (!IN6_IS_ADDR_UNSPECIFIED(&config->address) &&
        !util_address_equal(&config->address, config_address(config)))
        return config_fail(config, "--address gives the first device %s, and --device %s",
                           util_address_text(&config->address).text,
                           util_address_text(config_address(config)).text);
    for (unsigned i = 0; config->transport == CONFIG_IWARP && i < count; i++) {
        const struct profile *like = config_device(config, i).like;

        if (profile_lacks(like, PROFILE_IWARP))
            return config_fail(config,
                               "--transport iwarp: %s has no iWARP; of the profiles, e810 has",
                               like->adapter);
    }
    for (unsigned second = 1; second < count; second++)
        for (unsigned first = 0; first < second; first++)
            if (!check_pair(config, first, second))
                return false;
    return true;
}
