/* Which paths are worth trying, what their figures mean, and which of them have to work. No I/O. */
#include <errno.h>

#include "cli/ping/ping.h"

#define TOLERATED_LOSSES 1 /* of a path's hundreds of probes */

#define each_gid(gid, gids)                                                                   \
    for (const struct ping_gid *(gid) = (gids)->items; (gid) < (gids)->items + (gids)->count; \
         (gid)++)

static bool is_link_local(const struct in6_addr *address)
{
    return IN6_IS_ADDR_LINKLOCAL(address) ||
           (util_address_is_ipv4(address) && address->s6_addr[12] == 169 &&
            address->s6_addr[13] == 254);
}

static bool is_loopback(const struct in6_addr *address)
{
    return IN6_IS_ADDR_LOOPBACK(address) ||
           (util_address_is_ipv4(address) && address->s6_addr[12] == 127);
}

bool ping_is_routable(const struct ping_gid *gid)
{
    return (gid->kind == PING_ROCE_V2 || gid->kind == PING_IWARP) && !is_link_local(&gid->address);
}

static bool share_subnet(const struct ping_gid *a, const struct ping_gid *b)
{
    for (unsigned bit = 0; bit < UTIL_MIN(a->prefix, b->prefix); bit++)
        if ((a->address.s6_addr[bit / 8] ^ b->address.s6_addr[bit / 8]) & 0x80 >> bit % 8)
            return false;
    return a->kind != PING_INFINIBAND && !is_link_local(&a->address);
}

static bool same_port(const struct ping_gid *a, const struct ping_gid *b)
{
    return a->port == b->port && !strcmp(a->device, b->device);
}

static bool has_one_port(const struct ping_gids *gids)
{
    each_gid(gid, gids) if (!same_port(gid, gids->items)) return false;
    return true;
}

static bool has_address(const struct ping_gids *gids, const struct in6_addr *address)
{
    each_gid(gid, gids) if (util_address_equal(&gid->address, address)) return true;
    return false;
}

static bool could_connect(const struct ping_survey *survey, const struct ping_path *path,
                          bool one_host)
{
    const struct in6_addr *ours = &path->local->address, *theirs = &path->remote->address;

    if (path->local->kind != path->remote->kind)
        return false;
    if (path->local->kind == PING_INFINIBAND)
        return true;
    if (util_address_is_ipv4(ours) != util_address_is_ipv4(theirs) ||
        is_link_local(ours) != is_link_local(theirs) || is_loopback(ours) != is_loopback(theirs))
        return false;
    /* An address that both hosts have, as on a container bridge, leads to neither from the other.
     */
    if (!one_host && (is_loopback(ours) || has_address(&survey->remote, ours) ||
                      has_address(&survey->local, theirs)))
        return false;
    /* The kernel waits a second for each neighbour that is not on the link. */
    return ping_is_routable(path->local) || path->near || same_port(path->local, path->remote) ||
           has_one_port(&survey->local) || has_one_port(&survey->remote);
}

void ping_choose_paths(struct ping_survey *survey, const struct in6_addr *ours,
                       const struct in6_addr *theirs)
{
    bool one_host = util_address_equal(ours, theirs) || is_loopback(theirs);

    /* The likeliest first, in case there is no room for all. */
    for (int likely = 1; likely >= 0; likely--) {
        each_gid(local, &survey->local)
        {
            each_gid(remote, &survey->remote)
            {
                struct ping_path path = {
                    .local = local,
                    .remote = remote,
                    .named = ping_is_routable(local) && util_address_equal(&local->address, ours) &&
                             util_address_equal(&remote->address, theirs),
                    .near = share_subnet(local, remote),
                    .dscp_there = -1,
                    .dscp_back = -1,
                };

                if ((path.named || path.near) != likely || !could_connect(survey, &path, one_host))
                    continue;
                if (survey->path_count < PING_MAX_PATHS)
                    survey->paths[survey->path_count++] = path;
                else
                    survey->untried_count++;
            }
        }
    }
}

unsigned ping_largest_size(const struct ping_path *path)
{
    for (unsigned i = path->step_count; i--;)
        if (path->steps[i].answered)
            return path->steps[i].size;
    return 0;
}

struct ping_step ping_path_total(const struct ping_path *path)
{
    struct ping_step total = {0};

    for (const struct ping_step *step = path->steps; step < path->steps + path->step_count;
         step++) {
        total.sent += step->sent;
        total.arrived += step->arrived;
        total.answered += step->answered;
    }
    return total;
}

static enum ping_verdict verdict_of_error(int error)
{
    switch (error) {
    case ENETDOWN:
        return PING_PORT_DOWN;
    case ENETUNREACH:
    case ENODEV: /* the route leaves through another interface */
        return PING_NO_ROUTE;
    case EHOSTUNREACH:
    case ETIMEDOUT:
    case ECONNREFUSED:
        return PING_UNREACHABLE;
    default:
        return PING_FAILED;
    }
}

static bool is_rewritten(const struct ping_survey *survey, int dscp)
{
    return dscp >= 0 && (unsigned)dscp != survey->dscp;
}

static enum ping_verdict verdict_of(const struct ping_survey *survey, const struct ping_path *path)
{
    struct ping_step total = ping_path_total(path);
    unsigned largest = ping_largest_size(path);

    if (path->local->error == ENETDOWN || path->remote->error == ENETDOWN)
        return PING_PORT_DOWN;
    if (path->local_error || path->remote_error)
        return verdict_of_error(path->local_error ?: path->remote_error);
    if (path->arrives != path->returns)
        return PING_ONE_WAY;
    if (!path->arrives)
        return path->tcp_passes && path->local->kind == PING_ROCE_V2 ? PING_PORT_BLOCKED
                                                                     : PING_UNREACHABLE;
    if (largest && largest < path->steps[path->step_count - 1].size)
        return PING_LARGE_LOST;
    /* InfiniBand's subnet manager gives each path an MTU that both ends can take. */
    if (path->local->mtu != path->remote->mtu && path->local->kind != PING_INFINIBAND)
        return PING_MTU_DIFFERS;
    if (!largest || total.sent - total.answered > TOLERATED_LOSSES)
        return PING_LOSS;
    if (is_rewritten(survey, path->dscp_there) || is_rewritten(survey, path->dscp_back))
        return PING_DSCP_REWRITTEN;
    return PING_OK;
}

/* What the other paths say about one end of a path. */
struct end {
    bool has_near, near_connects, connects, port_connects;
};

static struct end look_at(const struct ping_survey *survey, const struct ping_gid *gid, bool local)
{
    struct end end = {0};

    for (const struct ping_path *path = survey->paths; path < survey->paths + survey->path_count;
         path++) {
        const struct ping_gid *other = local ? path->local : path->remote;
        bool connects = ping_connects(path);

        end.has_near |= other == gid && path->near;
        end.near_connects |= other == gid && path->near && connects;
        end.connects |= other == gid && connects;
        end.port_connects |= connects && same_port(other, gid);
    }
    return end;
}

static bool is_first_class(const struct ping_path *path)
{
    return ping_is_routable(path->local) || path->local->kind == PING_INFINIBAND;
}

static bool is_needed(const struct ping_survey *survey, const struct ping_path *path)
{
    struct end ours = look_at(survey, path->local, true);
    struct end theirs = look_at(survey, path->remote, false);

    if (!is_first_class(path) ||
        (path->local->error == ENETDOWN && path->remote->error == ENETDOWN))
        return false;
    if (path->named)
        return true;
    /* Separate rails may share a subnet: then each end reaches its own partner. */
    if (path->near)
        return path->arrives || !ours.near_connects || !theirs.near_connects;
    if (ours.has_near || theirs.has_near)
        return false;
    if (ping_connects(path))
        return true;
    if ((path->arrives || path->tcp_passes) && !ours.connects && !theirs.connects)
        return true;
    /* Ports of one name are taken for one rail. */
    return same_port(path->local, path->remote) && !ours.port_connects && !theirs.port_connects;
}

void ping_judge(struct ping_survey *survey)
{
    struct ping_path *end = survey->paths + survey->path_count;
    bool any_needed = false, any_works = false, any_first_class = false;

    for (struct ping_path *path = survey->paths; path < end; path++) {
        path->verdict = verdict_of(survey, path);
        path->needed = is_needed(survey, path);
        any_needed |= path->needed;
        any_works |= path->verdict == PING_OK;
        any_first_class |= is_first_class(path);
    }
    /* If nothing works, some path has to give the cause. */
    for (struct ping_path *path = survey->paths; !any_needed && !any_works && path < end; path++)
        path->needed = is_first_class(path) == any_first_class;
}
