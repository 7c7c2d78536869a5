/* The grammar of --fault and of inject. */
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "common/util/clock.h"
#include "device/fault/parser.h"

#define MAX_DELAY (10 * UTIL_SECOND)

enum {
    MAX_ERRNO = 255,
    MAX_ORDINAL = 65000, /* as many QPs as a process can have, and below any RoCE QP's number */
};

static char next_character(const char *from)
{
    return from[strspn(from, BLANKS)];
}

static bool is_among(char character, const char *set)
{
    return character && strchr(set, character);
}

/* Takes N or N+. */
static bool take_range(struct fault_parser *parser, struct fault_rule *rule)
{
    if (!fault_take_integer(parser, &rule->first))
        return false;
    rule->last = fault_take(parser, '+') ? UINT64_MAX : rule->first;
    return true;
}

/* Packets */

static const char *const packet_names[] = {
    [FAULT_ANY_PACKET] = "packet", [FAULT_SEND] = "send",
    [FAULT_WRITE] = "write",       [FAULT_READ] = "read",
    [FAULT_ATOMIC] = "atomic",     [FAULT_RESPONSE] = "response",
    [FAULT_ACK] = "ack",           [FAULT_NAK] = "nak",
    [FAULT_CNP] = "cnp",           [FAULT_CM] = "cm",
};

static bool take_packet_kind(struct fault_parser *parser, struct fault_rule *rule)
{
    struct fault_word word = fault_take_word(parser);

    for (rule->packets = 0; rule->packets < UTIL_COUNT(packet_names); rule->packets++)
        if (fault_is_word(word, packet_names[rule->packets]))
            return fault_take(parser, ':') ||
                   fault_refuse(parser,
                                "say which: %s:2 is the second, and %s:1%% one in a hundred",
                                packet_names[rule->packets], packet_names[rule->packets]);
    return fault_refuse(parser,
                        "no such kind of packet; there are send, write, read, atomic, response, "
                        "ack, nak, cnp and cm, and packet for any");
}

/* Whether the number that comes next is a count: whole, not 0, and with no percent sign. */
static bool count_follows(const struct fault_parser *parser)
{
    const char *number = parser->at + strspn(parser->at, BLANKS);
    const char *end = number + strspn(number, DIGITS);

    return end > number + strspn(number, "0") && *end != '.' && next_character(end) != '%' &&
           !(*end == ',' && is_among(end[1], DIGITS));
}

static bool take_packets(struct fault_parser *parser, struct fault_rule *rule, bool bare_count)
{
    bool has_kind = is_among(next_character(parser->at), LETTERS);

    if (has_kind && !take_packet_kind(parser, rule))
        return false;
    if ((has_kind || bare_count) && count_follows(parser))
        return take_range(parser, rule) ||
               fault_refuse(parser, "the number of a packet is a whole number of at most 64 bits");
    if (!fault_take_chance(parser, &rule->chance))
        return false;
    return !has_kind || rule->chance || parser->at[-1] == '%' ||
           fault_refuse(parser, "packets are counted from 1");
}

/* A bare number here is more likely a share that lacks its sign. */
static bool parse_share(struct fault_parser *parser, struct fault_rule *rule)
{
    return take_packets(parser, rule, false);
}

static bool parse_drop(struct fault_parser *parser, struct fault_rule *rule)
{
    return take_packets(parser, rule, true);
}

static bool parse_delay(struct fault_parser *parser, struct fault_rule *rule)
{
    return fault_take_time(parser, &rule->time) &&
           (rule->time <= MAX_DELAY || fault_refuse(parser, "a delay is at most 10s"));
}

static bool parse_seed(struct fault_parser *parser, struct fault_rule *rule)
{
    return fault_take_integer(parser, &rule->seed) ||
           fault_refuse(parser, "a seed is a whole number of at most 64 bits");
}

/* Events */

static bool parse_time(struct fault_parser *parser, struct fault_rule *rule)
{
    return fault_take_time(parser, &rule->time);
}

static bool parse_down(struct fault_parser *parser, struct fault_rule *rule)
{
    if (!fault_take_time(parser, &rule->time))
        return false;
    if (!fault_take(parser, '+'))
        return true;
    return fault_take_time(parser, &rule->length) &&
           (rule->length ||
            fault_refuse(parser, "the time after + is how long the port stays down, so not 0"));
}

/* Calls */

/* Takes a call's name, with or without "ibv_". */
static bool take_verb(struct fault_parser *parser, uint8_t *verb)
{
    struct fault_word word = fault_take_word(parser);

    if (word.length == 0)
        return fault_refuse(parser,
                            "expected a verb and the number of its call, as in ibv_reg_mr:3");
    for (*verb = 0; *verb < FAULT_VERB_COUNT; ++*verb) {
        const char *known = fault_verb_info(*verb)->name;

        if (fault_is_word(word, known) || fault_is_word(word, known + strlen("ibv_")))
            return true;
    }
    if (fault_is_word(word, "rdma_create_qp"))
        return fault_refuse(parser,
                            "that call fails when ibv_create_qp does, so name ibv_create_qp");
    for (*verb = 0; *verb < FAULT_VERB_COUNT; ++*verb) {
        const char *known = fault_verb_info(*verb)->name;

        if (word.length > strlen("rdma_") &&
            strncasecmp(word.text, known, UTIL_MIN(word.length, strlen(known))) == 0)
            return fault_refuse(
                parser, "no such verb; did you mean %s, which counts its variants too?", known);
    }
    return fault_refuse(parser,
                        "that is not a verb that can be made to fail, as ibv_reg_mr, "
                        "ibv_post_send and rdma_connect are; docs/faults.md lists them all");
}

static int errno_named(struct fault_word word)
{
    if (fault_is_word(word, "ENOTSUP"))
        return ENOTSUP;
    if (fault_is_word(word, "EWOULDBLOCK"))
        return EWOULDBLOCK;
    for (int error = 1; error <= MAX_ERRNO; error++)
        if (strerrorname_np(error) && fault_is_word(word, strerrorname_np(error)))
            return error;
    return 0;
}

static bool parse_fail(struct fault_parser *parser, struct fault_rule *rule)
{
    if (!take_verb(parser, &rule->verb))
        return false;

    const char *name = fault_verb_info(rule->verb)->name;

    if (!fault_take(parser, ':') || !take_range(parser, rule))
        return fault_refuse(parser,
                            "say which call fails: %s:3 is the third, %s:3+ all from the third",
                            name, name);
    if (rule->first == 0)
        return fault_refuse(parser, "calls are counted from 1");
    rule->error = (uint8_t)(fault_take(parser, ':') ? errno_named(fault_take_word(parser))
                                                    : fault_verb_info(rule->verb)->error);
    if (!rule->error)
        return fault_refuse(parser, "expected the name of an errno, as in %s:3:EFAULT", name);
    /* On the CM's descriptor these two mean "wait" and "not ours". */
    if (name[0] == 'r' && (rule->error == EAGAIN || rule->error == ENOTTY))
        return fault_refuse(parser, "the CM's calls cannot be made to fail with EAGAIN or ENOTTY");
    return true;
}

/* Items */

static const struct key {
    const char *name, *example;
    enum fault_kind kind;
    bool (*parse)(struct fault_parser *parser,
                  struct fault_rule *rule); /* NULL if it has no value */
} keys[] = {
    {"loss", "1%", FAULT_DROP, parse_share},
    {"drop", "5", FAULT_DROP, parse_drop},
    {"dup", "1%", FAULT_DUPLICATE, parse_share},
    {"duplicate", "1%", FAULT_DUPLICATE, parse_share},
    {"reorder", "1%", FAULT_REORDER, parse_share},
    {"corrupt", "1%", FAULT_CORRUPT, parse_share},
    {"ecn", "1%", FAULT_ECN, parse_share},
    {"delay", "2ms", FAULT_DELAY, parse_delay},
    {"seed", "7", FAULT_SEED, parse_seed},
    {"fail", "ibv_reg_mr:3", FAULT_FAIL, parse_fail},
    {"down", "5s+2s", FAULT_DOWN, parse_down},
    {"qp-error", "5s", FAULT_QP_ERROR, parse_time},
    {"gid-change", "5s", FAULT_GID_CHANGE, parse_time},
    {"fatal", "5s", FAULT_FATAL, parse_time},
    {"remove", "5s", FAULT_REMOVE, parse_time},
    {"up", "", FAULT_UP, NULL},
    {"clear", "", FAULT_CLEAR, NULL},
};

static bool take_value(struct fault_parser *parser, const struct key *key, struct fault_rule *rule)
{
    bool has_value = fault_take(parser, '=');

    if (!key->parse && !parser->use->injected)
        return fault_refuse(parser, "%s is for 'verbena inject', which changes a running program",
                            key->name);
    if (!key->parse)
        return !has_value || fault_refuse(parser, "%s takes no value", key->name);
    if (has_value)
        return key->parse(parser, rule);
    return (parser->use->injected && fault_is_event(rule)) ||
           fault_refuse(parser, "expected = and a value, as in %s=%s", key->name, key->example);
}

/* Takes @DEVICE and @qp:N, in either order. */
static bool take_limits(struct fault_parser *parser, struct fault_rule *rule)
{
    while (fault_take(parser, '@')) {
        const char *text = parser->at + strspn(parser->at, BLANKS);
        struct fault_word word = {text, strcspn(text, "@:" SEPARATORS)};
        uint64_t ordinal;

        parser->at = text + word.length;
        bool is_qp = fault_is_word(word, "qp") && fault_take(parser, ':');

        if (!word.length || (is_qp ? rule->ordinal : rule->device.length))
            return fault_refuse(parser,
                                "after @ comes one device or one QP, as in @verbena1 and @qp:2");
        if (!is_qp)
            rule->device = word;
        else if (parser->use->injected)
            return fault_refuse(parser, "name a running program's QP by its number, with --qp");
        else if (fault_take_integer(parser, &ordinal) && ordinal >= 1 && ordinal <= MAX_ORDINAL)
            rule->ordinal = (uint16_t)ordinal;
        else
            return fault_refuse(parser,
                                "QP numbers differ in every run, so @qp:2 is the second QP that "
                                "the process creates; count from 1 to %d",
                                MAX_ORDINAL);
    }
    return true;
}

static enum fault_scope scope_of(const struct fault_rule *rule)
{
    if (rule->kind == FAULT_FAIL)
        return fault_verb_info(rule->verb)->scope;
    if (rule->packets == FAULT_CM)
        return FAULT_OF_DEVICE;
    return fault_is_of_packets(rule) || rule->kind == FAULT_QP_ERROR || rule->kind == FAULT_CLEAR ||
                   (rule->kind == FAULT_SEED && !rule->ordinal)
               ? FAULT_OF_QP
               : FAULT_OF_DEVICE;
}

static bool check_limits(struct fault_parser *parser, const struct fault_rule *rule)
{
    enum fault_scope scope = scope_of(rule);

    if (scope < FAULT_OF_QP && (rule->ordinal || rule->qp))
        return fault_refuse(parser, "that belongs to no one QP, so it cannot be limited to one");
    if (scope < FAULT_OF_DEVICE && (rule->device.length || parser->use->one_device))
        return fault_refuse(parser,
                            "that call belongs to no device, so it cannot be limited to one");
    if (rule->device.length && parser->use->one_device)
        return fault_refuse(parser, "name the device once: with --device or with @");
    if (rule->kind == FAULT_ECN && (rule->packets == FAULT_CNP || rule->packets == FAULT_CM))
        return fault_refuse(parser, "CNPs and the CM's messages take no part in ECN");
    return true;
}

static bool check_for_tcp(struct fault_parser *parser, const struct fault_rule *rule)
{
    if (rule->kind == FAULT_GID_CHANGE)
        return fault_refuse(parser, "iWARP programs choose no GID; use --transport roce");
    if (!rule->chance && (!rule->first || rule->kind == FAULT_FAIL))
        return true;
    if (rule->kind == FAULT_ECN)
        return fault_refuse(parser, "iWARP runs on TCP, which has no CNPs; use --transport roce");
    if (rule->kind != FAULT_CORRUPT)
        return fault_refuse(parser, "iWARP runs on TCP, which hides loss, duplication and "
                                    "reordering; use corrupt, delay or down, or --transport roce");
    return rule->packets == FAULT_ANY_PACKET ||
           fault_refuse(parser, "on iWARP all FPDUs count alike, as in corrupt=packet:3");
}

static uint64_t end_of(const struct fault_rule *outage)
{
    return outage->length ? outage->time + outage->length : UTIL_NEVER;
}

static bool same_device(struct fault_word a, struct fault_word b)
{
    return a.length == b.length && (!a.length || !memcmp(a.text, b.text, a.length));
}

static bool check_against(struct fault_parser *parser, const struct key *key,
                          const struct fault_rule *rule, const struct fault_rule *earlier)
{
    bool same = same_device(rule->device, earlier->device);

    if (same && fault_replaces(rule, earlier))
        return fault_refuse(parser, "%s is given twice", key->name);
    if (rule->kind == FAULT_DOWN && earlier->kind == FAULT_DOWN &&
        (same || !rule->device.length || !earlier->device.length) &&
        rule->time <= end_of(earlier) && earlier->time <= end_of(rule))
        return fault_refuse(parser, "another down= has the port down in that time");
    return true;
}

static bool parse_item(struct fault_parser *parser)
{
    struct fault_spec *spec = parser->spec;
    const struct key *key = keys;

    parser->item = parser->at;
    for (struct fault_word word = fault_take_word(parser); !fault_is_word(word, key->name);)
        if (++key == keys + UTIL_COUNT(keys))
            return fault_refuse(
                parser,
                "no such fault; there are loss, drop, dup, reorder, corrupt, ecn, delay, "
                "seed, fail, down, qp-error, gid-change, fatal%s",
                parser->use->injected ? ", remove, up and clear" : " and remove");

    struct fault_rule rule = {.kind = key->kind, .qp = parser->use->qp};

    if (!take_value(parser, key, &rule) || !take_limits(parser, &rule))
        return false;
    if (*parser->at && !strchr(SEPARATORS, *parser->at))
        return fault_refuse(parser,
                            "unexpected text after the value; write it as in %s%s%s, with a comma "
                            "before the next fault",
                            key->name, key->parse ? "=" : "", key->example);
    if (!check_limits(parser, &rule) || (parser->use->over_tcp && !check_for_tcp(parser, &rule)))
        return false;
    for (unsigned i = 0; i < spec->count; i++)
        if (!check_against(parser, key, &rule, &spec->rules[i]))
            return false;
    if (spec->count == FAULT_MAX_RULES)
        return fault_refuse(parser, "there can be at most %d faults", FAULT_MAX_RULES);
    spec->rules[spec->count++] = rule;
    return true;
}

bool fault_parse_for(const char *text, const struct fault_use *use, struct fault_spec *spec,
                     struct fault_problem *problem)
{
    struct fault_parser parser = {.at = text, .use = use, .spec = spec, .problem = problem};

    spec->count = 0;
    while (*(parser.at += strspn(parser.at, SEPARATORS)))
        if (!parse_item(&parser))
            return false;
    if (!spec->count)
        snprintf(problem->text, sizeof(problem->text),
                 "no fault is named; an example is loss=1%%,delay=2ms");
    return spec->count != 0;
}
