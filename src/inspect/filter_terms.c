#include "inspect/filter_terms.h"

#include <ctype.h>
#include <stdio.h>

#include "common/util/endpoint.h"
#include "common/util/text.h"

#define RDMAP_BASE 256

static bool parse_range(struct inspect_term *term, const char *value)
{
    const char *dash = strchr(value, '-');
    uint64_t low, high;
    char first[32];

    if (snprintf(first, sizeof(first), "%.*s", (int)strcspn(value, "-"), value) >=
            (int)sizeof(first) ||
        !util_text_number(first, term->keyword->constant, &low) ||
        !util_text_number(dash ? dash + 1 : first, term->keyword->constant, &high))
        return false;
    term->low = low;
    term->high = high;
    return low <= high;
}

static bool parse_address(struct inspect_term *term, const char *value)
{
    const char *slash = strchr(value, '/');
    char text[INET6_ADDRSTRLEN + 1];

    snprintf(text, sizeof(text), "%.*s", (int)strcspn(value, "/"), value);
    if (!util_address_parse(text, &term->address))
        return false;
    uint64_t width = strchr(text, ':') ? 128 : 32;
    uint64_t prefix = width;
    if (slash && !util_text_number(slash + 1, width, &prefix))
        return false;
    term->prefix = (unsigned)(128 - width + prefix);
    return true;
}

static bool parse_network(struct inspect_term *term, const char *value)
{
    return strchr(value, '/') && parse_address(term, value);
}

/* Whether `part` is some of the words of `name`: "WRITE" and "WRITE_ONLY" in "RC_WRITE_ONLY". */
static bool has_words(const char *name, const char *part)
{
    size_t length = strlen(part);

    for (const char *at = name; at; at = strchr(at, '_') ? strchr(at, '_') + 1 : NULL)
        if (!strncmp(at, part, length) && (!at[length] || at[length] == '_'))
            return true;
    return false;
}

static bool parse_opcode(struct inspect_term *term, const char *value)
{
    uint64_t number = UINT64_MAX;
    bool any = util_text_number(value, UINT8_MAX, &number);
    char name[48] = "";

    if (!any)
        number = UINT64_MAX;
    for (size_t i = 0; value[i] && i + 1 < sizeof(name); i++)
        name[i] = (char)(value[i] == '-' ? '_' : toupper((unsigned char)value[i]));

    /* The specification says RDMA WRITE where our names say WRITE. */
    char *rdma = strstr(name, "RDMA_");

    if (rdma)
        memmove(rdma, rdma + 5, strlen(rdma + 5) + 1);
    for (unsigned i = 0; i < RDMAP_BASE + UTIL_COUNT(verbena_rdmap_operations); i++) {
        const char *known = i < RDMAP_BASE ? verbena_opcodes[i].name
                                           : verbena_rdmap_operations[i - RDMAP_BASE].name;
        bool atomic = i < RDMAP_BASE && (verbena_opcodes[i].headers & VERBENA_ATOMIC_ETH);

        if (i % RDMAP_BASE == number || (known && has_words(known, name)) ||
            (atomic && !strcmp(name, "ATOMIC"))) {
            term->opcodes[i / 32] |= 1U << i % 32;
            any = true;
        }
    }
    return any;
}

static bool parse_verdict(struct inspect_term *term, const char *value)
{
    static const char *const verdicts[] = {"unknown", "good", "bad"};

    for (term->low = 0; term->low < UTIL_COUNT(verdicts); term->low++)
        if (!strcasecmp(value, verdicts[term->low]))
            return true;
    return false;
}

static bool in_range(const struct inspect_term *term, uint64_t value)
{
    return value >= term->low && value <= term->high;
}

static bool in_network(const struct inspect_term *term, const struct in6_addr *address)
{
    unsigned whole = term->prefix / 8, rest = term->prefix % 8;

    return !memcmp(address, &term->address, whole) &&
           (!rest || !((address->s6_addr[whole] ^ term->address.s6_addr[whole]) >> (8 - rest)));
}

static bool test_address(const struct inspect_term *term, const struct inspect_event *event)
{
    const struct verbena_frame *frame = event->frame;

    if (!(frame->layers & (VERBENA_LAYER_IPV4 | VERBENA_LAYER_IPV6 | VERBENA_LAYER_GRH)))
        return false;
    return (term->side & INSPECT_SOURCE && in_network(term, &frame->route.source)) ||
           (term->side & INSPECT_DESTINATION && in_network(term, &frame->route.destination));
}

static bool test_lid(const struct inspect_term *term, const struct inspect_event *event)
{
    const struct verbena_lrh *lrh = &event->frame->lrh;

    return event->frame->layers & VERBENA_LAYER_LRH &&
           ((term->side & INSPECT_SOURCE && in_range(term, lrh->source_lid)) ||
            (term->side & INSPECT_DESTINATION && in_range(term, lrh->destination_lid)));
}

static bool test_qp(const struct inspect_term *term, const struct inspect_event *event)
{
    const struct verbena_ib *ib = inspect_event_ib(event);

    return ib && ((term->side & INSPECT_DESTINATION && in_range(term, ib->dest_qp)) ||
                  (term->side & INSPECT_SOURCE && event->has_source_qp &&
                   in_range(term, event->source_qp)));
}

static bool test_psn(const struct inspect_term *term, const struct inspect_event *event)
{
    return inspect_event_ib(event) && in_range(term, event->packet->ib.psn);
}

static bool test_frame(const struct inspect_term *term, const struct inspect_event *event)
{
    return in_range(term, event->number);
}

static bool names_stag(const struct inspect_term *term, const struct verbena_ddp *segment)
{
    bool whole = segment->header_length > VERBENA_DDP_UNTAGGED_SIZE;

    if (segment->tagged || segment->opcode == VERBENA_RDMAP_SEND_INV ||
        segment->opcode == VERBENA_RDMAP_SEND_SE_INV)
        return segment->header_length && in_range(term, segment->stag);
    if (segment->opcode == VERBENA_RDMAP_READ_REQUEST)
        return whole && (in_range(term, segment->read.source_stag) ||
                         in_range(term, segment->read.sink_stag));
    return segment->opcode == VERBENA_RDMAP_ATOMIC_REQUEST && whole &&
           in_range(term, segment->atomic.stag);
}

/* A key that the packet uses or invalidates, or that an upper protocol's message hands over. */
static bool test_rkey(const struct inspect_term *term, const struct inspect_event *event)
{
    const struct verbena_ib *ib = inspect_event_ib(event);

    for (unsigned i = 0; event->upper && i < event->upper->count; i++)
        if (event->upper->fields[i].is_key && in_range(term, event->upper->fields[i].value))
            return true;
    if (event->segment)
        return names_stag(term, event->segment);
    return ib && ((ib->headers & (VERBENA_RETH | VERBENA_ATOMIC_ETH) && in_range(term, ib->rkey)) ||
                  (ib->headers & VERBENA_IETH && in_range(term, ib->invalidate_rkey)));
}

static bool test_qkey(const struct inspect_term *term, const struct inspect_event *event)
{
    const struct verbena_ib *ib = inspect_event_ib(event);

    return ib && ib->headers & VERBENA_DETH && in_range(term, ib->qkey);
}

static bool test_pkey(const struct inspect_term *term, const struct inspect_event *event)
{
    return inspect_event_ib(event) && in_range(term, event->packet->ib.pkey);
}

enum remark {
    RESEND,
    GAP,
    TRIMMED,
};

static bool test_remark(const struct inspect_term *term, const struct inspect_event *event)
{
    const bool remarks[] = {
        [RESEND] = event->resend, [GAP] = event->gap, [TRIMMED] = event->trimmed};

    return remarks[term->keyword->constant];
}

bool inspect_keyword_is_mark(const struct inspect_keyword *keyword)
{
    return keyword->test == test_remark && keyword->constant != TRIMMED;
}

static bool test_dscp(const struct inspect_term *term, const struct inspect_event *event)
{
    return event->type != INSPECT_PAUSE && in_range(term, event->frame->route.traffic_class >> 2);
}

static bool test_opcode(const struct inspect_term *term, const struct inspect_event *event)
{
    if (!inspect_event_ib(event) && !event->segment)
        return false;

    unsigned i = event->segment ? RDMAP_BASE + event->segment->opcode : event->packet->ib.opcode;

    return term->opcodes[i / 32] >> i % 32 & 1;
}

static bool test_checksum(const struct inspect_term *term, const struct inspect_event *event)
{
    return event->packet ? event->packet->icrc == term->low
                         : event->fpdu && event->fpdu->check == term->low;
}

static bool test_protocol(const struct inspect_term *term, const struct inspect_event *event)
{
    return term->keyword->constant >> event->frame->protocol & 1;
}

static bool test_syndrome(const struct inspect_term *term, const struct inspect_event *event)
{
    const struct verbena_ib *ib = inspect_event_ib(event);

    return ib && (ib->syndrome & VERBENA_AETH_TYPE_MASK) == term->keyword->constant;
}

static bool test_cnp(const struct inspect_term *term, const struct inspect_event *event)
{
    (void)term;
    return inspect_event_ib(event) &&
           verbena_opcodes[event->packet->ib.opcode].kind == VERBENA_KIND_CNP;
}

static bool test_ce(const struct inspect_term *term, const struct inspect_event *event)
{
    (void)term;
    return (event->frame->route.traffic_class & 3) == 3 ||
           (event->packet && event->packet->ib.fecn);
}

static bool test_cm(const struct inspect_term *term, const struct inspect_event *event)
{
    (void)term;
    return event->is_cm || event->mpa;
}

static bool test_mad(const struct inspect_term *term, const struct inspect_event *event)
{
    (void)term;
    return event->mad;
}

static bool test_upper(const struct inspect_term *term, const struct inspect_event *event)
{
    return event->upper && event->upper->protocol == term->keyword->constant;
}

enum inspect_outcomes inspect_term_outcomes(const struct inspect_term *term,
                                            const struct inspect_event *event)
{
    const struct inspect_keyword *keyword = term->keyword;
    const struct verbena_route *route = &event->frame->route;

    if (keyword->test == test_syndrome || keyword->test == test_cnp || keyword->test == test_cm ||
        keyword->test == test_mad)
        return INSPECT_MAY_FAIL;
    if (keyword->test == test_protocol)
        return test_protocol(term, event) ? INSPECT_MAY_PASS : INSPECT_MAY_FAIL;
    /* On native InfiniBand only some of two hosts' packets may have addresses. */
    if (keyword->test == test_address && event->frame->protocol != VERBENA_PROTOCOL_IB &&
        !in_network(term, &route->source) && !in_network(term, &route->destination))
        return INSPECT_MAY_FAIL;
    return INSPECT_MAY_DO_EITHER;
}

#define NUMBER_24 "a number below 2^24, or a range such as 16-31"
#define OPERATION \
    "a number below 256, or words of an operation's name, such as write or read_request"
#define NUMBER_32 "a number below 2^32, or a range"
#define MOMENT "seconds since the first frame or since 1970, 10:37:44.25 or 2026-01-31T10:37:44"
#define VERDICT "good, bad or unknown"
#define PROTOCOL(name) (1U << VERBENA_PROTOCOL_##name)

const struct inspect_keyword *inspect_keyword_find(const char *word)
{
    static const struct inspect_keyword keywords[] = {
        {"host", test_address, parse_address, NULL, true, 0},
        {"net", test_address, parse_network, NULL, true, 0},
        {"gid", test_address, parse_address, "an IPv6 or IPv4 address", true, 0},
        {"lid", test_lid, parse_range, "a number below 65536, or a range", true, UINT16_MAX},
        {"qp", test_qp, parse_range, NUMBER_24, true, VERBENA_PSN_MASK},
        {"psn", test_psn, parse_range, NUMBER_24, false, VERBENA_PSN_MASK},
        {"frame", test_frame, parse_range, "a number, or a range such as 100-200", false,
         UINT64_MAX},
        {"rkey", test_rkey, parse_range, NUMBER_32, false, UINT32_MAX},
        {"stag", test_rkey, parse_range, NUMBER_32, false, UINT32_MAX},
        {"qkey", test_qkey, parse_range, NUMBER_32, false, UINT32_MAX},
        {"pkey", test_pkey, parse_range, "a number below 65536, or a range", false, UINT16_MAX},
        {"after", inspect_test_time, inspect_parse_time, MOMENT, false, INSPECT_TIME_FROM},
        {"before", inspect_test_time, inspect_parse_time, MOMENT, false, INSPECT_TIME_TO},
        {"time", inspect_test_time, inspect_parse_time, "FROM-TO, each as " MOMENT, false,
         INSPECT_TIME_FROM | INSPECT_TIME_TO},
        {"resend", test_remark, .constant = RESEND},
        {"gap", test_remark, .constant = GAP},
        {"trimmed", test_remark, .constant = TRIMMED},
        {"dscp", test_dscp, parse_range, "a number below 64, or a range", false, 63},
        {"op", test_opcode, parse_opcode, OPERATION, false, 0},
        {"opcode", test_opcode, parse_opcode, OPERATION, false, 0},
        {"icrc", test_checksum, parse_verdict, VERDICT, false, 0},
        {"crc", test_checksum, parse_verdict, VERDICT, false, 0},
        {"roce", test_protocol, .constant = PROTOCOL(ROCEV1) | PROTOCOL(ROCEV2)},
        {"rocev1", test_protocol, .constant = PROTOCOL(ROCEV1)},
        {"rocev2", test_protocol, .constant = PROTOCOL(ROCEV2)},
        {"ib", test_protocol, .constant = PROTOCOL(IB)},
        {"iwarp", test_protocol, .constant = PROTOCOL(TCP)},
        {"pause", test_protocol, .constant = PROTOCOL(PAUSE)},
        {"nak", test_syndrome, .constant = VERBENA_AETH_NAK},
        {"rnr", test_syndrome, .constant = VERBENA_AETH_RNR},
        {"cnp", test_cnp, .constant = 0},
        {"ce", test_ce, .constant = 0},
        {"cm", test_cm, .constant = 0},
        {"mad", test_mad, .constant = 0},
        {"iser", test_upper, .constant = INSPECT_UPPER_ISER},
        {"nvmeof", test_upper, .constant = INSPECT_UPPER_NVME},
        {"nfs", test_upper, .constant = INSPECT_UPPER_RPC},
        {"smb", test_upper, .constant = INSPECT_UPPER_SMB},
    };

    for (size_t i = 0; i < UTIL_COUNT(keywords); i++)
        if (!strcasecmp(word, keywords[i].word))
            return &keywords[i];
    return NULL;
}
