/* What `check` says last: what it found, and what it could not see. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/log.h"
#include "common/util/memory.h"
#include "common/util/text.h"
#include "watch/report/session.h"

struct tally {
    unsigned kinds, processes;
    uint64_t count;
};

static const char *plural(uint64_t count, const char *ending)
{
    return count == 1 ? "" : ending;
}

static void print_tallies(FILE *out, struct tally tallies[2][RULE_COUNT])
{
    for (enum rule_severity severity = RULE_ERROR; severity <= RULE_WARNING; severity++) {
        for (enum rule_id rule = 0; rule < RULE_COUNT; rule++) {
            const struct tally *tally = &tallies[severity][rule];

            if (!tally->kinds)
                continue;
            fprintf(out, "  %s: %u %s%s", rule_table[rule].name, tally->kinds,
                    rule_severity_name(severity), plural(tally->kinds, "s"));
            if (tally->count > tally->kinds)
                fprintf(out, ", %" PRIu64 " times", tally->count);
            if (tally->processes > 1)
                fprintf(out, ", in %s%u processes", tally->kinds > 1 ? "at least " : "",
                        tally->processes);
            fputc('\n', out);
        }
    }
}

static void print_suppressions(FILE *out, const struct report_suppressions *all)
{
    for (const struct report_suppression *at = all->first; at; at = at->next) {
        char line[PATH_MAX], safe[PATH_MAX];

        if (!at->used)
            continue;
        if (at->file)
            snprintf(line, sizeof(line), "%s, line %u", at->file, at->line);
        else
            snprintf(line, sizeof(line), "Verbena's own '%s %s %s'", at->rule,
                     at->library ? "library" : "function", at->pattern);
        fprintf(out, "  suppressed %" PRIu64 " time%s by %s\n", at->used, plural(at->used, "s"),
                util_text_printable(safe, sizeof(safe), line, strlen(line)));
    }
}

static void print_gap(FILE *out, const struct report_gap *gap)
{
    const char *before = "  not applied:";

    for (enum rule_id rule = 0; rule < RULE_COUNT; rule++) {
        if (gap->rules & 1U << rule) {
            fprintf(out, "%s %s", before, rule_table[rule].name);
            before = ",";
        }
    }
    fprintf(out, " (%s)\n", gap->reason);
}

static void print_processes(FILE *out, unsigned count, const char *what)
{
    if (count)
        fprintf(out, "  INCOMPLETE: %u process%s %s\n", count, plural(count, "es"), what);
}

unsigned report_lost_processes(const struct report_session *session)
{
    return session->collector->unreadable + session->damaged;
}

static void print_blind_spots(FILE *out, const struct report_session *session,
                              const struct collector *collector)
{
    for (const struct report_gap *gap = session->gaps; gap; gap = gap->next)
        print_gap(out, gap);
    print_processes(out, session->bypassed,
                    "used a vendor's own interface, such as mlx5dv, where no rule sees requests");
    print_processes(out, session->overwhelmed,
                    "had objects or requests that could not be followed");
    print_processes(out, report_lost_processes(session), "could not be checked in full");
    print_processes(out, collector->abandoned, "had not ended");
    if (session->dropped[RULE_ERROR] || session->dropped[RULE_WARNING])
        fprintf(out,
                "  INCOMPLETE: there was no room to keep %" PRIu64 " more errors and %" PRIu64
                " more warnings\n",
                session->dropped[RULE_ERROR], session->dropped[RULE_WARNING]);
}

static void print_verdict(FILE *out, const struct report_session *session, unsigned processes,
                          const unsigned totals[2], const char *conditions)
{
    if (!processes) {
        fprintf(out, "verbena: NOTHING WAS CHECKED%s\n",
                report_lost_processes(session) ? "" : ": no process was seen to use RDMA");
        return;
    }
    fprintf(
        out, "verbena: %u error%s and %u warning%s in %u process%s, with %" PRIu64 " QP%s%s%s%s\n",
        totals[RULE_ERROR], plural(totals[RULE_ERROR], "s"), totals[RULE_WARNING],
        plural(totals[RULE_WARNING], "s"), processes, plural(processes, "es"), session->qps,
        plural(session->qps, "s"), session->devices[0] ? " on " : "", session->devices, conditions);
}

bool report_summarize(const struct report_session *session, const char *conditions)
{
    const struct collector *collector = session->collector;
    struct tally tallies[2][RULE_COUNT] = {0};
    unsigned totals[2] = {0};
    char *text;
    size_t length;
    FILE *out = util_need(open_memstream(&text, &length));

    util_table_for_each (slot, &session->kinds) {
        const struct report_kind *kind = slot->value;
        struct tally *tally = &tallies[kind->severity][kind->rule];

        if (kind->suppression)
            continue;
        totals[kind->severity]++;
        tally->kinds++;
        tally->count += kind->count;
        tally->processes = UTIL_MAX(tally->processes, kind->processes);
    }
    print_verdict(out, session, collector->processes, totals, conditions);
    print_tallies(out, tallies);
    print_suppressions(out, &session->suppressions);
    print_blind_spots(out, session, collector);
    fclose(out);
    util_write_all(session->out, text, length);
    free(text);
    return totals[RULE_ERROR] || session->dropped[RULE_ERROR];
}
