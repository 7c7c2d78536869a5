/*
 * Parses and applies filters. As in libpcap, `and` and `or` have one precedence and group from the
 * left. Whatever is not one of our terms goes to libpcap, in pieces as large as the grouping
 * allows.
 */
#include "inspect/filter.h"

#include <pcap/pcap.h>

#include "inspect/filter_terms.h"

enum {
    TEXT_MAX = 16384,
    DEPTH_MAX = 64,
    LINKS_MAX = 8, /* in one pcapng file */
};

enum node_type {
    NODE_TERM,
    NODE_LIBPCAP,
    NODE_NOT,
    NODE_AND,
    NODE_OR,
};

struct node {
    enum node_type type;
    struct node *left, *right;
    struct inspect_term term;
    char *expression;
    unsigned vlans; /* how often `vlan` stands before the expression */
    size_t program_count;
    struct program {
        int link;
        bool valid;
        struct bpf_program code;
    } programs[LINKS_MAX];
};

struct inspect_filter {
    struct node *root;
    bool names_pauses;
    bool names_marks, has_marks;
    bool anchored; /* its times are since 1970 */
};

struct token {
    char *word;
    size_t start, end; /* in the text */
};

struct parser {
    const char *text;
    struct token *tokens;
    size_t count;
    unsigned depth;
    struct inspect_term last; /* a bare value repeats the last keyword, as in `qp 1 or 2` */
    struct inspect_filter *filter;
    struct inspect_problem *problem;
};

static void free_node(struct node *node)
{
    while (node) {
        struct node *left = node->left;

        free_node(node->right);
        for (size_t i = 0; i < node->program_count; i++)
            if (node->programs[i].valid)
                pcap_freecode(&node->programs[i].code);
        free(node->expression);
        free(node);
        node = left;
    }
}

static struct node *new_node(enum node_type type, struct node *left, struct node *right)
{
    struct node *node = util_allocate(sizeof(*node));

    node->type = type;
    node->left = left;
    node->right = right;
    return node;
}

static char *copy_text(const char *text, size_t length)
{
    return memcpy(util_allocate(length + 1), text, length);
}

static size_t token_length(const char *at)
{
    size_t length = 0;

    if (!strncmp(at, "&&", 2) || !strncmp(at, "||", 2) || !strncmp(at, "!=", 2))
        return 2;
    while (at[length] && !strchr(" \t\r\n()!&|", at[length]))
        length++;
    return length ? length : 1;
}

static void tokenise(struct parser *parser)
{
    const char *text = parser->text;

    parser->tokens = util_allocate(strlen(text) * sizeof(*parser->tokens));
    for (size_t at = 0; text[at += strspn(text + at, " \t\r\n")];) {
        size_t length = token_length(text + at);

        parser->tokens[parser->count++] =
            (struct token){copy_text(text + at, length), at, at + length};
        at += length;
    }
}

static bool is(const struct parser *parser, size_t i, const char *word, const char *symbol)
{
    return !strcasecmp(parser->tokens[i].word, word) || !strcmp(parser->tokens[i].word, symbol);
}

/* Where the operand that starts at `i` ends: at an `and` or `or` outside parentheses. */
static size_t operand_end(const struct parser *parser, size_t i, size_t end)
{
    for (int depth = 0; i < end; i++) {
        bool either =
            i && i + 1 < end && is(parser, i - 1, "src", "dst") && is(parser, i + 1, "src", "dst");

        if (!depth && !either && (is(parser, i, "and", "&&") || is(parser, i, "or", "||")))
            break;
        depth += is(parser, i, "(", "(") - is(parser, i, ")", ")");
    }
    return i;
}

static bool is_parenthesised(const struct parser *parser, size_t first, size_t end)
{
    int depth = 0;

    for (size_t i = first; i < end; i++) {
        depth += is(parser, i, "(", "(") - is(parser, i, ")", ")");
        if (depth <= 0)
            return i > first && i == end - 1;
    }
    return false;
}

static struct node *libpcap_node(struct parser *parser, size_t first, size_t end)
{
    struct node *node = new_node(NODE_LIBPCAP, NULL, NULL);
    size_t start = parser->tokens[first].start;

    node->expression = copy_text(parser->text + start, parser->tokens[end - 1].end - start);
    for (size_t i = 0; i < first; i++)
        node->vlans += is(parser, i, "vlan", "vlan");
    return node;
}

static struct node *refuse(struct parser *parser, const char *word, const char *reason,
                           const char *detail)
{
    inspect_fail(parser->problem, "bad filter: '%s' %s%s", word, reason, detail);
    return NULL;
}

static struct node *term_node(struct parser *parser, const struct inspect_term *term)
{
    struct node *node = new_node(NODE_TERM, NULL, NULL);

    node->term = *term;
    parser->last = (struct inspect_term){.keyword = term->keyword, .side = term->side};
    parser->filter->names_pauses |= !strcmp(term->keyword->word, "pause");
    parser->filter->names_marks |= inspect_keyword_is_mark(term->keyword);
    return node;
}

static struct node *parse_term(struct parser *parser, size_t first, size_t end)
{
    struct inspect_term term = {.side = INSPECT_EITHER};
    size_t i = first;

    if (is(parser, i, "src", "dst") && i + 1 < end)
        term.side = is(parser, i++, "src", "src") ? INSPECT_SOURCE : INSPECT_DESTINATION;
    if ((term.keyword = inspect_keyword_find(parser->tokens[i].word)))
        i++;
    else if (i > first)
        term.keyword = inspect_keyword_find("host");
    else if (end == first + 1 && parser->last.keyword && parser->last.keyword->parse)
        term = parser->last;

    const struct inspect_keyword *keyword = term.keyword;
    bool named = keyword && i > first;

    if (keyword && !keyword->sided && term.side != INSPECT_EITHER)
        return refuse(parser, keyword->word, "takes no src or dst", "");
    if (keyword && !keyword->parse)
        return i == end
                   ? term_node(parser, &term)
                   : refuse(parser, keyword->word, "takes no value: join terms with and or or", "");
    if (keyword && i + 1 == end && keyword->parse(&term, parser->tokens[i].word))
        return term_node(parser, &term);
    if (named && keyword->expects)
        return refuse(parser, keyword->word, "takes one value: ", keyword->expects);
    parser->last.keyword = NULL;
    return libpcap_node(parser, first, end);
}

static struct node *parse_sequence(struct parser *parser, size_t first, size_t end);

static struct node *parse_operand(struct parser *parser, size_t first, size_t end)
{
    if (first == end)
        return refuse(parser, parser->tokens[first ? first - 1 : 0].word, "lacks an operand", "");

    bool negated = is(parser, first, "not", "!");

    if (!negated && !is_parenthesised(parser, first, end))
        return parse_term(parser, first, end);
    if (++parser->depth > DEPTH_MAX)
        return refuse(parser, parser->tokens[first].word, "is nested more than 64 deep", "");

    struct node *inner = negated ? parse_operand(parser, first + 1, end)
                                 : parse_sequence(parser, first + 1, end - 1);

    parser->depth--;
    if (inner && inner->type == NODE_LIBPCAP) {
        free_node(inner);
        return libpcap_node(parser, first, end);
    }
    return inner && negated ? new_node(NODE_NOT, inner, NULL) : inner;
}

/*
 * Neighbours that are both libpcap's are joined where that keeps the meaning, since it carries
 * context from one to the next: `port 1 or 2`, `vlan and udp`.
 */
static struct node *parse_sequence(struct parser *parser, size_t first, size_t end)
{
    size_t stop = operand_end(parser, first, end), run = first;
    struct node *node = parse_operand(parser, first, stop);

    while (node && stop < end) {
        enum node_type type = is(parser, stop, "and", "&&") ? NODE_AND : NODE_OR;
        size_t start = stop + 1;

        stop = operand_end(parser, start, end);

        struct node *right = parse_operand(parser, start, stop);
        struct node **last = node->type == type && run > first ? &node->right : &node;

        if (!right) {
            free_node(node);
            return NULL;
        }
        if (right->type == NODE_LIBPCAP && (*last)->type == NODE_LIBPCAP) {
            free_node(right);
            free_node(*last);
            *last = libpcap_node(parser, run, stop);
        } else {
            node = new_node(type, node, right);
            run = start;
        }
    }
    return node;
}

struct inspect_filter *inspect_filter_parse(char *const *words, int count,
                                            struct inspect_problem *problem)
{
    char text[TEXT_MAX + 2] = "";
    size_t length = 0;

    for (int i = 0; i < count; i++) {
        if (length + strlen(words[i]) > TEXT_MAX) {
            problem->usage = true;
            inspect_fail(problem, "bad filter: it is longer than %d characters", TEXT_MAX);
            return NULL;
        }
        length = (size_t)(stpcpy(stpcpy(text + length, words[i]), " ") - text);
    }

    struct inspect_filter *filter = util_allocate(sizeof(*filter));
    struct parser parser = {.text = text, .filter = filter, .problem = problem};

    tokenise(&parser);
    if (parser.count && !(filter->root = parse_sequence(&parser, 0, parser.count))) {
        problem->usage = true;
        free(filter);
        filter = NULL;
    }
    for (size_t i = 0; i < parser.count; i++)
        free(parser.tokens[i].word);
    free(parser.tokens);
    return filter;
}

void inspect_filter_free(struct inspect_filter *filter)
{
    if (filter)
        free_node(filter->root);
    free(filter);
}

/*
 * In libpcap each `vlan` moves the offsets of all that follows it. A piece that is compiled apart
 * gets the same moves from clauses that are always true.
 */
static bool compile(pcap_t *pcap, const struct node *node, struct bpf_program *code)
{
    static const char move[] = "(len >= 0 or vlan) and ";
    char *text =
        util_allocate(node->vlans * sizeof(move) + strlen(node->expression) + sizeof("()"));
    char *at = text;

    for (unsigned i = 0; i < node->vlans; i++)
        at = stpcpy(at, move);
    stpcpy(stpcpy(stpcpy(at, "("), node->expression), ")");

    bool done =
        !pcap_compile(pcap, code, node->vlans ? text : node->expression, 1, PCAP_NETMASK_UNKNOWN);

    free(text);
    return done;
}

/* The node's program for a link type; NULL, with the reason, if there can be none. */
static const struct bpf_program *program_for(struct node *node, int link,
                                             struct inspect_problem *problem)
{
    for (size_t i = 0; i < node->program_count; i++)
        if (node->programs[i].link == link)
            return node->programs[i].valid ? &node->programs[i].code : NULL;
    if (node->program_count == LINKS_MAX)
        return NULL;

    struct program *program = &node->programs[node->program_count++];
    pcap_t *pcap = pcap_open_dead(link, INSPECT_SNAP_MAX);

    program->link = link;
    program->valid = pcap && compile(pcap, node, &program->code);
    if (!program->valid && problem)
        inspect_fail(
            problem, "bad filter: '%.200s': %s%s", node->expression,
            pcap ? pcap_geterr(pcap) : "out of memory",
            link == DLT_ERF || link == DLT_INFINIBAND
                ? "; on this link type only qp, op, lid, host and the other RDMA terms work"
                : "");
    if (pcap)
        pcap_close(pcap);
    return program->valid ? &program->code : NULL;
}

static bool check_node(struct node *node, int link, struct inspect_problem *problem)
{
    for (; node; node = node->left)
        if ((node->type == NODE_LIBPCAP && !program_for(node, link, problem)) ||
            !check_node(node->right, link, problem))
            return false;
    return true;
}

bool inspect_filter_check(struct inspect_filter *filter, int link, struct inspect_problem *problem)
{
    if (filter->names_marks && !filter->has_marks)
        inspect_fail(problem, "bad filter: only dump knows resend and gap");
    else if (check_node(filter->root, link, problem))
        return true;
    problem->usage = true;
    return false;
}

static bool passes(struct node *node, const struct inspect_event *event)
{
    const struct inspect_record *record = event->record;
    const struct bpf_program *program;

    switch (node->type) {
    case NODE_TERM:
        return node->term.keyword->test(&node->term, event);
    case NODE_LIBPCAP:
        program = program_for(node, record->link, NULL);
        return program && pcap_offline_filter(program,
                                              &(struct pcap_pkthdr){.caplen = record->captured,
                                                                    .len = record->length},
                                              record->bytes);
    case NODE_NOT:
        return !passes(node->left, event);
    case NODE_AND:
        return passes(node->left, event) && passes(node->right, event);
    default:
        return passes(node->left, event) || passes(node->right, event);
    }
}

static void anchor(struct node *node, uint64_t start)
{
    for (; node; node = node->left) {
        inspect_anchor_time(&node->term, start);
        anchor(node->right, start);
    }
}

bool inspect_filter_passes(struct inspect_filter *filter, const struct inspect_event *event)
{
    if (!filter->root)
        return true;
    if (!filter->anchored) {
        const struct inspect_record *record = event->record;

        anchor(filter->root,
               event->time - (record->source ? record->time - record->source->first_time : 0));
        filter->anchored = true;
    }
    return passes(filter->root, event);
}

static enum inspect_outcomes outcomes(const struct node *node, const struct inspect_event *event)
{
    if (node->type == NODE_TERM)
        return inspect_term_outcomes(&node->term, event);
    if (node->type == NODE_LIBPCAP)
        return INSPECT_MAY_DO_EITHER;

    enum inspect_outcomes left = outcomes(node->left, event);

    if (node->type == NODE_NOT)
        return left == INSPECT_MAY_DO_EITHER ? left : left ^ INSPECT_MAY_DO_EITHER;

    enum inspect_outcomes right = outcomes(node->right, event);
    enum inspect_outcomes decisive = node->type == NODE_AND ? INSPECT_MAY_FAIL : INSPECT_MAY_PASS;

    return left == decisive || right == decisive ? decisive : left | right;
}

bool inspect_filter_needs_marks(const struct inspect_filter *filter,
                                const struct inspect_event *event)
{
    return !filter->root || outcomes(filter->root, event) & INSPECT_MAY_PASS;
}

bool inspect_filter_take_marks(struct inspect_filter *filter)
{
    filter->has_marks = true;
    return filter->names_marks;
}

bool inspect_filter_names_pauses(const struct inspect_filter *filter)
{
    return filter->names_pauses;
}

const char *inspect_filter_for_kernel(const struct inspect_filter *filter)
{
    return filter->root ? filter->root->expression : NULL;
}
