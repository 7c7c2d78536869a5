/* Notes are judged in the order of their times, so two ends meet only if both exist at once. */
#include "watch/report/connections.h"

#include <infiniband/verbs.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/endpoint.h"
#include "common/util/memory.h"
#include "common/util/text.h"
#include "watch/findings/connection.h"
#include "watch/report/session.h"

struct report_note {
    struct collector_process *owner;
    uint32_t place; /* in the process's findings */
    enum rule_id rule;
    struct findings_end end;
    struct findings_stack stack;
};

enum mistake {
    WRONG_MTU = 1 << 0,
    WRONG_GID = 1 << 1,
    WRONG_PSN = 1 << 2,
    TOO_DEEP = 1 << 3,
    WRONG_PATH = WRONG_MTU | WRONG_GID | WRONG_PSN,
};

struct end {
    struct collector_process *owner;
    uint32_t id;
    struct end *peer, *next_unpaired;
    bool was_paired, sends;
    unsigned own_mistakes, mistakes; /* that are reported: of this end, and of either */
    struct findings_path path;
    struct findings_sending sending;
    uint32_t reads;
    struct findings_stack to_rtr, to_rts, posted;
};

/* Reporting */

struct site {
    const char *what;
    const struct end *end;
    const struct findings_stack *stack;
};

#define SITES(...) ((const struct site[]){__VA_ARGS__, {0}})

static UTIL_PRINTF(4, 5) void report(struct report_session *session, enum rule_id rule,
                                     const struct site *sites, const char *format, ...)
{
    struct findings_entry entry = {.kind = FINDINGS_FINDING, .rule = rule, .severity = RULE_ERROR};
    struct collector_process *owners[FINDINGS_MAX_STACKS] = {0};

    UTIL_FORMAT(entry.text, format);
    for (; sites->what; sites++) {
        struct findings_stack *stack = &entry.stacks[entry.stack_count];

        *stack = *sites->stack;
        snprintf(stack->what, sizeof(stack->what), "%s", sites->what);
        owners[entry.stack_count++] = sites->end->owner;
    }
    report_session_add(session, &entry, owners);
}

struct name {
    char text[64];
};

static struct name name_of_peer(const struct end *end)
{
    const struct end *peer = end->peer;
    struct name name;

    if (peer->owner == end->owner)
        snprintf(name.text, sizeof(name.text), "QP 0x%06x", peer->path.qp);
    else
        snprintf(name.text, sizeof(name.text), "QP 0x%06x of process %u", peer->path.qp,
                 peer->owner->pid);
    return name;
}

/* Returns whether the end has not been reported for this before. */
static bool is_new(struct end *end, enum mistake mistake)
{
    bool before = end->own_mistakes & mistake;

    end->own_mistakes |= mistake;
    end->mistakes |= mistake;
    end->peer->mistakes |= mistake;
    return !before;
}

/* Comparing. Each of these judges one direction, from `end` to its peer. */

static void compare_mtus(struct report_session *session, struct end *end)
{
    const struct end *peer = end->peer;

    if (end->path.mtu > peer->path.mtu && is_new(end, WRONG_MTU))
        report(session, RULE_PATH_MISMATCH,
               SITES({"connected", end, &end->to_rtr}, {"peer connected", peer, &peer->to_rtr}),
               "QP 0x%06x has a path_mtu of %u bytes, and its peer, %s, one of %u", end->path.qp,
               end->path.mtu, name_of_peer(end).text, peer->path.mtu);
}

static bool has_gid(const struct findings_path *path)
{
    return path->has_grh && !IN6_IS_ADDR_UNSPECIFIED(&path->gid);
}

static void compare_gids(struct report_session *session, struct end *end)
{
    const struct end *peer = end->peer;

    if (end->path.has_grh && has_gid(&peer->path) &&
        !util_address_equal(&end->path.peer_gid, &peer->path.gid) && is_new(end, WRONG_GID))
        report(session, RULE_PATH_MISMATCH,
               SITES({"connected", end, &end->to_rtr}, {"peer connected", peer, &peer->to_rtr}),
               "QP 0x%06x has the dgid %s, and the sgid_index of its peer, %s, names %s",
               end->path.qp, util_address_text(&end->path.peer_gid).text, name_of_peer(end).text,
               util_address_text(&peer->path.gid).text);
}

/* UC takes the PSN of any message's first packet, and an XRC connection carries requests one way.
 */
static bool sends_reliably(const struct end *end)
{
    return end->sends && (end->path.type == IBV_QPT_RC || end->path.type == IBV_QPT_XRC_SEND);
}

static void compare_psns(struct report_session *session, struct end *end)
{
    const struct end *peer = end->peer;

    if (sends_reliably(end) && end->sending.sq_psn != peer->path.rq_psn && is_new(end, WRONG_PSN))
        report(session, RULE_PATH_MISMATCH,
               SITES({"moved to RTS", end, &end->to_rts}, {"peer connected", peer, &peer->to_rtr}),
               "QP 0x%06x has the sq_psn %u, and its peer, %s, the rq_psn %u", end->path.qp,
               end->sending.sq_psn, name_of_peer(end).text, peer->path.rq_psn);
}

static void compare_depths(struct report_session *session, struct end *end)
{
    const struct end *peer = end->peer;

    if (sends_reliably(end) && end->reads > peer->path.max_dest_rd_atomic && is_new(end, TOO_DEEP))
        report(session, RULE_READ_DEPTH,
               SITES({"posted", end, &end->posted}, {"max_rd_atomic set", end, &end->to_rts},
                     {"peer's max_dest_rd_atomic set", peer, &peer->to_rtr}),
               "QP 0x%06x has %u Reads and atomics under way, with a max_rd_atomic of %u, and its "
               "peer, %s, has a max_dest_rd_atomic of %u",
               end->path.qp, end->reads, end->sending.max_rd_atomic, name_of_peer(end).text,
               peer->path.max_dest_rd_atomic);
}

static void compare(struct report_session *session, struct end *end)
{
    compare_mtus(session, end);
    compare_gids(session, end);
    compare_psns(session, end);
    compare_depths(session, end);
}

/* Pairing */

static uint64_t numbers(uint32_t qp, uint32_t peer_qp)
{
    return (uint64_t)qp << 32 | peer_qp;
}

static bool leads_to(const struct findings_path *from, const struct findings_path *to)
{
    return from->has_grh && has_gid(to) && util_address_equal(&from->peer_gid, &to->gid);
}

/*
 * Equal hosts hand out equal QP numbers, so an address must agree too. One direction is enough,
 * since the other may be the mistake.
 */
static bool are_peers(const struct findings_path *a, const struct findings_path *b)
{
    if (a->has_grh && b->has_grh)
        return leads_to(a, b) || leads_to(b, a);
    return a->lid && a->peer_lid == b->lid && b->peer_lid == a->lid;
}

static void list_unpaired(struct report_connections *all, struct end *end)
{
    uint64_t key = numbers(end->path.qp, end->path.peer_qp);
    struct end *last = util_table_get(&all->unpaired, key);

    if (!last) {
        util_put(&all->unpaired, key, end);
        return;
    }
    while (last->next_unpaired)
        last = last->next_unpaired;
    last->next_unpaired = end;
}

static void unlist(struct report_connections *all, struct end *end)
{
    uint64_t key = numbers(end->path.qp, end->path.peer_qp);
    struct end *at = util_table_get(&all->unpaired, key);

    if (at == end && end->next_unpaired)
        util_put(&all->unpaired, key, end->next_unpaired);
    else if (at == end)
        util_table_remove(&all->unpaired, key);
    for (; at; at = at->next_unpaired)
        if (at->next_unpaired == end)
            at->next_unpaired = end->next_unpaired;
    end->next_unpaired = NULL;
}

/* A QP may be its own peer. */
static void find_peer(struct report_connections *all, struct end *end)
{
    list_unpaired(all, end);
    struct end *peer = util_table_get(&all->unpaired, numbers(end->path.peer_qp, end->path.qp));

    while (peer && !are_peers(&end->path, &peer->path))
        peer = peer->next_unpaired;
    if (!peer)
        return;
    unlist(all, end);
    unlist(all, peer);
    end->peer = peer;
    peer->peer = end;
    end->was_paired = peer->was_paired = true;
}

static uint64_t key_of(const struct collector_process *owner, uint32_t id)
{
    return (uint64_t)owner->number << 32 | id;
}

static void close_end(struct report_session *session, struct end *end)
{
    static const char reason[] = "in full, since a connection's other end was not checked";

    if (!end->was_paired && end->sends) {
        report_session_gap(session, RULE_READ_DEPTH, reason);
        report_session_gap(session, RULE_PATH_MISMATCH, reason);
    }
    if (end->peer)
        end->peer->peer = NULL;
    unlist(&session->connections, end);
    free(util_table_remove(&session->connections.ends, key_of(end->owner, end->id)));
}

/* Notes */

static struct end *take_path(struct report_connections *all, struct end *end,
                             const struct report_note *note)
{
    if (!end) {
        end = util_allocate(sizeof(*end));
        end->owner = note->owner;
        end->id = note->end.id;
        util_put(&all->ends, key_of(end->owner, end->id), end);
    }
    unlist(all, end);
    end->path = note->end.receives;
    end->to_rtr = note->stack;
    if (!end->was_paired)
        find_peer(all, end);
    return end;
}

/* Comparing says more, and the requester's own count decides on the depth. */
static void take_evidence(struct report_session *session, const struct end *end,
                          const struct report_note *note)
{
    if (note->rule == RULE_READ_DEPTH ? end->was_paired : end->mistakes & WRONG_PATH)
        return;
    report(session, note->rule,
           SITES({"posted", end, &note->stack}, {"connected", end, &end->to_rtr}),
           "QP 0x%06x: %.*s", end->path.qp, (int)sizeof(note->end.evidence), note->end.evidence);
}

static void judge(struct report_session *session, const struct report_note *note)
{
    struct report_connections *all = &session->connections;
    struct end *end = util_table_get(&all->ends, key_of(note->owner, note->end.id));

    if (note->end.kind == FINDINGS_END_RECEIVES)
        end = take_path(all, end, note);
    if (!end)
        return;
    switch (note->end.kind) {
    case FINDINGS_END_SENDS:
        end->sends = true;
        end->sending = note->end.sends;
        end->to_rts = note->stack;
        break;
    case FINDINGS_END_READS:
        end->reads = note->end.reads;
        end->posted = note->stack;
        break;
    case FINDINGS_END_EVIDENCE:
        take_evidence(session, end, note);
        return;
    case FINDINGS_END_CLOSED:
        close_end(session, end);
        return;
    default:
        break;
    }
    if (end->peer) {
        compare(session, end);
        compare(session, end->peer);
    }
}

void report_connections_note(struct report_session *session, struct collector_process *owner,
                             const struct findings_entry *entry)
{
    struct report_connections *all = &session->connections;

    if (all->count == all->capacity) {
        all->capacity = 2 * all->capacity + 16;
        all->notes = util_resize(all->notes, all->capacity, sizeof(*all->notes));
    }
    struct report_note *note = &all->notes[all->count++];

    *note = (struct report_note){.owner = owner, .place = entry->id, .rule = entry->rule};
    memcpy(&note->end, entry->note, UTIL_MIN(entry->note_size, sizeof(note->end)));
    if (entry->stack_count)
        note->stack = entry->stacks[0];
}

static int by_time(const void *first, const void *second)
{
    const struct report_note *a = first, *b = second;

    if (a->end.time != b->end.time)
        return a->end.time < b->end.time ? -1 : 1;
    return (a->place > b->place) - (a->place < b->place);
}

void report_connections_judge(struct report_session *session, uint64_t time)
{
    struct report_connections *all = &session->connections;
    size_t done = 0;

    if (!all->count)
        return;
    qsort(all->notes, all->count, sizeof(*all->notes), by_time);
    for (; done < all->count && all->notes[done].end.time <= time; done++)
        judge(session, &all->notes[done]);
    all->count -= done;
    memmove(all->notes, all->notes + done, all->count * sizeof(*all->notes));
}

void report_connections_forget(struct report_session *session, struct collector_process *owner)
{
    struct report_connections *all = &session->connections;
    size_t kept = 0, count = 0;

    /* A process whose clock is ahead of ours, in a time namespace, has its notes left. */
    for (size_t i = 0; i < all->count; i++) {
        if (all->notes[i].owner == owner)
            judge(session, &all->notes[i]);
        else
            all->notes[kept++] = all->notes[i];
    }
    all->count = kept;
    struct end **own = util_resize(NULL, all->ends.count + 1, sizeof(struct end *));

    util_table_for_each (slot, &all->ends)
        if (((struct end *)slot->value)->owner == owner)
            own[count++] = slot->value;
    while (count)
        close_end(session, own[--count]);
    free(own);
}

void report_connections_free(struct report_connections *connections)
{
    free(connections->notes);
    util_table_free_all(&connections->ends);
    util_table_clear(&connections->unpaired);
}
