/* The survey as text or JSON. The keys and the verdicts' names are a promise to users: only add. */
#include <errno.h>
#include <jansson.h>
#include <stdlib.h>

#include "cli/ping/ping.h"

#define CAUSE_SIZE 640
#define LISTED_CAUSES 8

static const char *const verdict_names[] = {
    [PING_OK] = "ok",
    [PING_DSCP_REWRITTEN] = "dscp-rewritten",
    [PING_LOSS] = "loss",
    [PING_LARGE_LOST] = "mtu",
    [PING_MTU_DIFFERS] = "mtu",
    [PING_ONE_WAY] = "one-way",
    [PING_PORT_BLOCKED] = "port-blocked",
    [PING_UNREACHABLE] = "unreachable",
    [PING_NO_ROUTE] = "no-route",
    [PING_PORT_DOWN] = "port-down",
    [PING_FAILED] = "failed",
};

static const char *const kind_names[PING_KINDS] = {"RoCEv2", "InfiniBand", "iWARP", "RoCEv1"};

#define each_path(path, survey)                            \
    for (const struct ping_path *(path) = (survey)->paths; \
         (path) < (survey)->paths + (survey)->path_count; (path)++)

#define SAY(...) (void)snprintf(out, CAUSE_SIZE, __VA_ARGS__)

static void explain_error(const struct ping_path *path, char *out)
{
    bool here =
        path->verdict == PING_PORT_DOWN ? path->local->error == ENETDOWN : path->local_error;
    const struct ping_gid *from = here ? path->local : path->remote;
    struct util_endpoint_text source = util_address_text(&from->address);
    struct util_endpoint_text target =
        util_address_text(&(here ? path->remote : path->local)->address);
    const char *host = here ? "this host" : "the server";
    int error = here ? path->local_error : path->remote_error;

    if (path->verdict == PING_PORT_DOWN)
        SAY("%s/%u is down on %s", from->device, from->port, host);
    else if (path->verdict == PING_NO_ROUTE)
        SAY("%s has no route for that GID, from %s to %s; see 'ip route get %s from %s' there",
            host, source.text, target.text, target.text, source.text);
    else
        SAY("%s cannot send from %s to %s: %s%s", host, source.text, target.text, strerror(error),
            error == ENOMEM && from->error ? "; see 'ulimit -l'" : "");
}

static void explain(const struct ping_survey *survey, const struct ping_path *path, char *out)
{
    struct util_endpoint_text ours = util_address_text(&path->local->address);
    struct util_endpoint_text theirs = util_address_text(&path->remote->address);
    struct ping_step total = ping_path_total(path);
    bool there = path->dscp_there >= 0 && (unsigned)path->dscp_there != survey->dscp;

    *out = '\0';
    if (path->local_error || path->remote_error)
        explain_error(path, out);
    else if (path->verdict == PING_UNREACHABLE && ping_is_routable(path->local))
        SAY("nothing passes, not even TCP: a switch or router has no route for that GID, or a "
            "firewall drops all");
    else if (path->verdict == PING_UNREACHABLE)
        SAY("nothing passes: the two ports are not on one %s",
            path->local->kind == PING_INFINIBAND ? "fabric and partition"
                                                 : "link, and this GID cannot cross a router");
    else if (path->verdict == PING_PORT_BLOCKED)
        SAY("UDP port 4791 is blocked: TCP passes between these addresses, and RoCE does not");
    else if (path->verdict == PING_ONE_WAY)
        SAY("packets pass one way only: none gets from %s to %s%s",
            path->arrives ? theirs.text : ours.text, path->arrives ? ours.text : theirs.text,
            path->tcp_passes ? ". TCP does, so UDP port 4791 is blocked in that direction" : "");
    else if (path->verdict == PING_MTU_DIFFERS)
        SAY("the RDMA MTU is %u here and %u on the server, which loses the larger packets of a "
            "program that does not take the lower: give both interfaces one MTU",
            path->local->mtu, path->remote->mtu);
    else if (path->verdict == PING_LARGE_LOST)
        SAY("large packets are lost: %u bytes pass and %u do not, so the MTU of a switch or router "
            "on the way is too small. Raise it, or lower the hosts'",
            ping_largest_size(path),
            ping_largest_size(path) == 64 ? 256 : 2 * ping_largest_size(path));
    else if (path->verdict == PING_LOSS)
        SAY("packet loss: %u of %u probes were lost on the way there, and %u on the way back",
            total.sent - total.arrived, total.sent,
            total.arrived - UTIL_MIN(total.answered, total.arrived));
    else if (path->verdict == PING_DSCP_REWRITTEN)
        SAY("DSCP is rewritten from %u to %d on the way %s, which moves RoCE to another queue: "
            "have the switches trust DSCP",
            survey->dscp, there ? path->dscp_there : path->dscp_back, there ? "there" : "back");
}

/* Lower is better. */
static unsigned rank_of(const struct ping_path *path)
{
    return !path->needed << 6 | path->local->kind << 4 | !ping_is_routable(path->local) << 3 |
           !path->named << 2 | !path->near << 1 | !util_address_is_ipv4(&path->local->address);
}

static const struct ping_path *best_path(const struct ping_survey *survey)
{
    const struct ping_path *best = NULL;

    each_path(path, survey) if (path->verdict == PING_OK &&
                                (!best || rank_of(path) < rank_of(best))) best = path;
    return best;
}

/* One index has to do for all of a host's ports, so these are the ports that work with the best. */
static json_t *port_list(const struct ping_survey *survey, const struct ping_path *best, bool local,
                         const char *prefix)
{
    char list[PING_MAX_GIDS * 80] = ",", name[96];

    each_path(path, survey)
    {
        const struct ping_gid *gid = local ? path->local : path->remote;

        if (path->verdict != PING_OK || path->needed != best->needed ||
            gid->kind != best->local->kind || path->local->index != best->local->index ||
            path->remote->index != best->remote->index)
            continue;
        snprintf(name, sizeof(name), ",%s:%u,", gid->device, gid->port);
        size_t length = strlen(list);
        if (!strstr(list, name))
            snprintf(list + length, sizeof(list) - length, "%s", name + 1);
    }
    return json_sprintf("%s%.*s", prefix, (int)strlen(list) - 2, list + 1);
}

/* The variables for one host. Neither library runs on iWARP. */
static json_t *settings_for(const struct ping_survey *survey, const struct ping_path *best,
                            bool local)
{
    const struct ping_gid *gid = local ? best->local : best->remote;
    json_t *settings = json_object();

    if (gid->kind == PING_IWARP)
        return settings;
    /* To NCCL, a leading = means whole names. */
    json_object_set_new(settings, "NCCL_IB_HCA", port_list(survey, best, local, "="));
    json_object_set_new(settings, "UCX_NET_DEVICES", port_list(survey, best, local, ""));
    json_object_set_new(settings, "NCCL_IB_GID_INDEX", json_sprintf("%u", gid->index));
    json_object_set_new(settings, "UCX_IB_GID_INDEX", json_sprintf("%u", gid->index));
    return settings;
}

static void print_gid(const struct ping_gid *gid, FILE *out)
{
    fprintf(out, "%s/%u ", gid->device, gid->port);
    if (gid->kind != PING_IWARP)
        fprintf(out, "GID %u ", gid->index);
    fprintf(out, "(%s)", util_address_text(&gid->address).text);
}

static void print_ends(const struct ping_path *path, FILE *out)
{
    print_gid(path->local, out);
    fputs(" to ", out);
    print_gid(path->remote, out);
}

static void print_path(const struct ping_path *path, FILE *out)
{
    print_ends(path, out);
    fprintf(out, ", %s: %s%s\n", kind_names[path->local->kind], verdict_names[path->verdict],
            path->verdict == PING_OK || path->needed ? ""
            : ping_is_routable(path->local) || path->local->kind == PING_INFINIBAND
                ? " (no fault: taken for separate networks)"
                : " (no fault: this GID is for one link only)");
    for (unsigned i = 0; i < path->step_count; i++) {
        const struct ping_step *step = &path->steps[i];

        fprintf(out, "  %4u bytes: %3u sent, %3u lost", step->size, step->sent,
                step->sent - step->answered);
        if (step->answered)
            fprintf(out, ", round trip min/mean/max %.1f/%.1f/%.1f us", (double)step->min_ns / 1e3,
                    (double)step->total_ns / 1e3 / step->answered, (double)step->max_ns / 1e3);
        fputc('\n', out);
    }
}

static void print_advice(const struct ping_survey *survey, const struct ping_path *best, FILE *out)
{
    fputs("\nUse ", out);
    print_ends(best, out);
    if (best->local->kind == PING_IWARP) {
        fputs(". iWARP programs choose by address, and need no GID index.\n", out);
        return;
    }
    fprintf(out, ", with an RDMA MTU of up to %u.\n", ping_largest_size(best));
    for (int local = 1; local >= 0; local--) {
        json_t *settings = settings_for(survey, best, local), *value;
        const char *name;

        fputs(local ? "  On this host: " : "  On the server:", out);
        json_object_foreach(settings, name, value)
            fprintf(out, " %s=%s", name, json_string_value(value));
        fputc('\n', out);
        json_decref(settings);
    }
}

static void print_text(const struct ping_survey *survey, const struct ping_path *best, FILE *out)
{
    char cause[CAUSE_SIZE];
    unsigned broken = 0;

    each_path(path, survey) print_path(path, out);
    if (survey->untried_count)
        fprintf(out, "%u more pairs of GIDs, the least likely, were not tried.\n",
                survey->untried_count);
    if (best)
        print_advice(survey, best, out);
    each_path(path, survey)
    {
        if (!ping_is_broken(path) || ++broken > LISTED_CAUSES)
            continue;
        explain(survey, path, cause);
        fputs("\nBroken: ", out);
        print_ends(path, out);
        fprintf(out, ":\n  %s.\n", cause);
    }
    if (broken > LISTED_CAUSES)
        fprintf(out, "\n%u more paths are broken; --json gives every cause.\n",
                broken - LISTED_CAUSES);
}

static json_t *number_or_null(bool known, json_int_t number)
{
    return known ? json_integer(number) : json_null();
}

static json_t *gid_object(const struct ping_gid *gid)
{
    bool has_gids = gid->kind != PING_IWARP;

    return json_pack("{s:s, s:i, s:o, s:s, s:o}", "device", gid->device, "port", gid->port,
                     "gid_index", number_or_null(has_gids, gid->index), "address",
                     util_address_text(&gid->address).text, "mtu",
                     number_or_null(has_gids, gid->mtu));
}

static json_t *step_object(const struct ping_step *step)
{
    json_t *times = step->answered
                        ? json_pack("{s:f, s:f, s:f}", "min", (double)step->min_ns / 1e3, "mean",
                                    (double)step->total_ns / 1e3 / step->answered, "max",
                                    (double)step->max_ns / 1e3)
                        : json_null();

    return json_pack("{s:i, s:i, s:i, s:i, s:o}", "bytes", step->size, "sent", step->sent,
                     "arrived", step->arrived, "lost", step->sent - step->answered, "round_trip_us",
                     times);
}

static json_t *path_object(const struct ping_survey *survey, const struct ping_path *path)
{
    json_t *sizes = json_array();
    char cause[CAUSE_SIZE];

    explain(survey, path, cause);
    for (unsigned i = 0; i < path->step_count; i++)
        json_array_append_new(sizes, step_object(&path->steps[i]));
    return json_pack("{s:o, s:o, s:s, s:s, s:b, s:s?, s:o, s:o, s:o}", "local",
                     gid_object(path->local), "remote", gid_object(path->remote), "type",
                     kind_names[path->local->kind], "verdict", verdict_names[path->verdict],
                     "broken", ping_is_broken(path), "cause", *cause ? cause : NULL, "dscp_there",
                     number_or_null(path->dscp_there >= 0, path->dscp_there), "dscp_back",
                     number_or_null(path->dscp_back >= 0, path->dscp_back), "sizes", sizes);
}

static json_t *advice_object(const struct ping_survey *survey, const struct ping_path *best,
                             bool local)
{
    json_t *object = gid_object(local ? best->local : best->remote);

    json_object_set_new(object, "environment", settings_for(survey, best, local));
    return object;
}

static void print_json(const struct ping_survey *survey, const struct ping_path *best, bool ok,
                       FILE *out)
{
    json_t *paths = json_array();

    each_path(path, survey) json_array_append_new(paths, path_object(survey, path));
    json_t *use = best ? json_pack("{s:o, s:o}", "local", advice_object(survey, best, true),
                                   "remote", advice_object(survey, best, false))
                       : json_null();
    json_t *root = json_pack("{s:b, s:s?, s:i, s:o, s:i, s:o}", "ok", ok, "problem",
                             *survey->problem ? survey->problem : NULL, "dscp", survey->dscp,
                             "paths", paths, "untried", survey->untried_count, "use", use);
    json_dumpf(root, out, JSON_COMPACT | JSON_REAL_PRECISION(7));
    fputc('\n', out);
    json_decref(root);
}

bool ping_report(const struct ping_survey *survey, bool json, FILE *out)
{
    const struct ping_path *best = best_path(survey);
    bool ok = best;

    each_path(path, survey) ok &= !ping_is_broken(path);
    if (json)
        print_json(survey, best, ok, out);
    else
        print_text(survey, best, out);
    return ok;
}

const char *ping_kind_name(const struct ping_gid *gid)
{
    return kind_names[gid->kind];
}
