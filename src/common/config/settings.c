/* The table of settings, and their text in both directions. */
#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "common/config/internal.h"
#include "common/util/endpoint.h"

enum kind {
    FLAG,
    CHOICE,
    ADDRESS,
    NAME,
    COUNT,
    SPECS,
    PROFILE,
    FAULT,
    PATH,
    SEED,
};

struct setting {
    const char *option, *variable;
    enum kind kind;
    size_t offset;
    const char *choices[4]; /* in the order of their enum */
    const char *expected;
};

#define AT(member) .offset = offsetof(struct config, member)

static const struct setting settings[] = {
    {"transport",
     "VERBENA_TRANSPORT",
     CHOICE,
     AT(transport),
     {"roce", "iwarp"},
     "use roce or iwarp"},
    {"wire", "VERBENA_WIRE", FLAG, AT(wire)},
    {"capture", "VERBENA_CAPTURE", PATH, AT(capture)},
    {"fault", "VERBENA_FAULT", FAULT, AT(fault)},
    {"strict", "VERBENA_STRICT", FLAG, AT(strict)},
    {"explain", "VERBENA_EXPLAIN", FLAG, AT(explain)},
    {"log", "VERBENA_LOG", PATH, AT(log)},
    {"port-space",
     "VERBENA_PORT_SPACE",
     CHOICE,
     AT(port_space),
     {"unified", "separate"},
     "use unified or separate"},
    {"address", "VERBENA_ADDRESS", ADDRESS, AT(address)},
    {"device-name", "VERBENA_DEVICE_NAME", NAME, AT(device_name)},
    {"devices", "VERBENA_DEVICES", COUNT, AT(devices)},
    {"device", "VERBENA_DEVICE", SPECS, AT(spec_text)},
    {"like", "VERBENA_LIKE", PROFILE, AT(like)},
    {"mpa", "VERBENA_MPA", CHOICE, AT(mpa), {"2-rtr", "2", "1"}, "use 1, 2 or 2-rtr"},
    {"no-crc", "VERBENA_NO_CRC", FLAG, AT(no_crc)},
    {"no-batching", "VERBENA_NO_BATCHING", FLAG, AT(no_batching)},
    /* `check` sets these. */
    {"seed", "VERBENA_SEED", SEED, AT(seed)},
    {"worst", "VERBENA_WORST", FLAG, AT(worst)},
    {"scramble", "VERBENA_SCRAMBLE", FLAG, AT(scramble)},
};
_Static_assert(UTIL_COUNT(settings) == CONFIG_SETTINGS + 3, "CONFIG_SETTINGS counts the options");

bool config_fail(struct config *config, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(config->problem, sizeof(config->problem), format, arguments);
    va_end(arguments);
    return false;
}

/* Each parser returns NULL, or a phrase that says what is wrong. */

static const char *parse_flag(const char *text, bool *flag)
{
    static const char *const words[] = {"0", "1", "false", "true", "no", "yes", "off", "on"};

    for (size_t i = 0; i < UTIL_COUNT(words); i++)
        if (!strcasecmp(text, words[i])) {
            *flag = i % 2;
            return NULL;
        }
    return "use 1 or 0";
}

static const char *parse_choice(const struct setting *setting, const char *text, unsigned *choice)
{
    if (setting->offset == offsetof(struct config, transport) && !strcasecmp(text, "rocev2"))
        text = "roce";
    for (unsigned i = 0; setting->choices[i]; i++)
        if (!strcasecmp(text, setting->choices[i])) {
            *choice = i;
            return NULL;
        }
    return setting->expected;
}

const char *config_parse_address(char *text, struct in6_addr *address)
{
    size_t length = strlen(text);

    if (text[0] == '[' && text[length - 1] == ']') {
        text[length - 1] = '\0';
        text++;
    }
    if (!util_address_parse(text, address))
        return "give one IPv4 or IPv6 address in numbers, with no port, prefix length or zone";
    if (IN6_IS_ADDR_UNSPECIFIED(address) ||
        (util_address_is_ipv4(address) && !address->s6_addr32[3]))
        return "give one address of this host, or leave the setting out to use them all";
    if (IN6_IS_ADDR_LINKLOCAL(address))
        return "a link-local address cannot be used; give a global or unique local one";
    return NULL;
}

/* The name becomes a folder of /sys and part of lists such as "verbena0:1,mlx5_0:1". */
const char *config_parse_name(const char *text, char name[CONFIG_NAME_SIZE])
{
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";

    if (strlen(text) >= CONFIG_NAME_SIZE)
        return "a name has at most 63 characters";
    if (text[strspn(text, allowed)] || text[0] == '.' || text[0] == '-')
        return "a name has letters, digits and '_', and after the first character '-' and '.'";
    memcpy(name, text, strlen(text) + 1);
    return NULL;
}

static const char *parse_seed(struct config *config, const char *text)
{
    char *end;

    errno = 0;
    unsigned long long seed = strtoull(text, &end, strncasecmp(text, "0x", 2) ? 10 : 16);
    if (!isdigit((unsigned char)text[0]) || *end || errno)
        return "give a whole number from 0 to 18446744073709551615";
    snprintf(config->seed, sizeof(config->seed), "%llu", seed);
    return NULL;
}

static const char *parse(struct config *config, const struct setting *setting, const char *value)
{
    void *field = (char *)config + setting->offset;
    char text[CONFIG_FAULT_SIZE];

    if (setting->kind == PATH)
        return config_parse_path(value, field);
    if (setting->kind == SPECS)
        return config_add_specs(config, value);
    value += strspn(value, " \t");
    size_t length = strlen(value);
    while (length && isspace((unsigned char)value[length - 1]))
        length--;
    if (!length || length >= sizeof(text))
        return length ? "it is longer than 1023 bytes" : "it is empty";
    snprintf(text, sizeof(text), "%.*s", (int)length, value);
    switch (setting->kind) {
    case FLAG:
        return parse_flag(text, field);
    case CHOICE:
        return parse_choice(setting, text, field);
    case ADDRESS:
        return config_parse_address(text, field);
    case PROFILE:
        return config_parse_profile(text, field);
    case NAME:
        return config_parse_name(text, field);
    case COUNT:
        return config_parse_device_count(text, field);
    case SEED:
        return parse_seed(config, text);
    default:
        memcpy(field, text, length + 1);
        return NULL;
    }
}

bool config_preloaded(void)
{
    const char *list = getenv("LD_PRELOAD");

    return list && strstr(list, CONFIG_LIBRARY);
}

bool config_from_environment(struct config *config)
{
    memset(config, 0, sizeof(*config));
    for (const struct setting *s = settings; s < settings + UTIL_COUNT(settings); s++) {
        const char *value = getenv(s->variable);
        bool given = value && value[strspn(value, " \t\r\n")];
        const char *wrong = given ? parse(config, s, value) : NULL;

        if (wrong)
            return config_fail(config, "%s='%.200s': %s", s->variable, value, wrong);
    }
    if (config_preloaded())
        memcpy(config->outer_capture, config->capture, sizeof(config->capture));
    return true;
}

void config_options(struct option *options)
{
    for (int i = 0; i < CONFIG_SETTINGS; i++)
        options[i] = (struct option){settings[i].option,
                                     settings[i].kind == FLAG ? no_argument : required_argument,
                                     NULL, CONFIG_OPTION + i};
}

bool config_set_option(struct config *config, int code, const char *value)
{
    const struct setting *setting = &settings[code - CONFIG_OPTION];

    if ((setting->kind == COUNT || setting->kind == SPECS) && !config->devices_by_option) {
        config->devices_by_option = true;
        config->devices = config->spec_count = 0;
        config->spec_text[0] = '\0';
    }
    const char *wrong = parse(config, setting, value ? value : "1");
    return !wrong || config_fail(config, "--%s '%.200s': %s", setting->option, value, wrong);
}

bool config_set_seed(struct config *config, const char *value)
{
    return config_set_option(config, CONFIG_OPTION + CONFIG_SETTINGS, value);
}

bool config_check(struct config *config)
{
    bool iwarp = config->transport == CONFIG_IWARP;

    if (iwarp && config->port_space == CONFIG_SEPARATE)
        return config_fail(config, "--port-space separate makes no sense with iWARP, whose "
                                   "connections are TCP connections and use TCP's ports");
    if (iwarp && config->no_batching)
        return config_fail(config, "--no-batching makes no sense with iWARP: it is about UDP");
    if (!iwarp && config->no_crc)
        return config_fail(config, "--no-crc needs --transport iwarp: RoCE always has its ICRC");
    if (!iwarp && config->mpa != CONFIG_MPA_2_RTR)
        return config_fail(config, "--mpa needs --transport iwarp: RoCE has no MPA");
    if (config->log[0] && !strcmp(config->log, config->capture))
        return config_fail(config, "--log and --capture name the same file, %s", config->log);
    return config_check_devices(config);
}

void config_visit_settings(const struct config *config,
                           void (*visit)(const char *name, const char *value, void *context),
                           void *context)
{
    struct util_endpoint_text address = util_address_text(&config->address);
    char count[16] = "";

    if (config->devices)
        snprintf(count, sizeof(count), "%u", config->devices);
    for (const struct setting *s = settings; s < settings + UTIL_COUNT(settings); s++) {
        const void *field = (const char *)config + s->offset;
        const char *value = field;

        if (s->kind == FLAG)
            value = *(const bool *)field ? "1" : "";
        else if (s->kind == CHOICE)
            value = *(const unsigned *)field ? s->choices[*(const unsigned *)field] : "";
        else if (s->kind == PROFILE)
            value = config->like ? config->like->name : "";
        else if (s->kind == ADDRESS)
            value = IN6_IS_ADDR_UNSPECIFIED(&config->address) ? "" : address.text;
        else if (s->kind == COUNT)
            value = count;
        visit(s->variable, *value ? value : NULL, context);
    }
}
