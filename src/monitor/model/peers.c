/* A port's link, by itself and beside its peers: those of its rail, or else those of its model. */
#include <stdlib.h>
#include <string.h>

#include "monitor/model/judge.h"

#define IDLE 0.02 /* of the link's rate */
#define BUSY 0.25
#define EVEN 0.1 /* by how much the loads of one host's ports differ in a job */

struct member {
    uint64_t group;
    double value;
    struct monitor_port *port;
    size_t index; /* in the judge's ports */
    double usual; /* its peers' value, if it differs from them */
    bool judged;
};

struct setting {
    double (*value)(const struct monitor_port *port); /* NAN leaves the port out */
    bool by_model;      /* ports of different models may differ in it */
    size_t least_model; /* ports of one model that make a group, where a rail has just one */
    void (*judge)(const struct monitor_judge *judge, struct member *group, size_t size, bool rail);
    void (*report)(struct monitor_judge *judge, const struct member *member);
};

static int compare_members(const void *left, const void *right)
{
    const struct member *a = left, *b = right;

    if (a->group != b->group)
        return a->group < b->group ? -1 : 1;
    return (a->value > b->value) - (a->value < b->value);
}

/* The length of the run of members from `first` on that have its group and, if asked, value. */
static size_t run_length(const struct member *first, const struct member *end, bool same_value)
{
    const struct member *next = first;

    while (next < end && next->group == first->group &&
           (!same_value || next->value == first->value))
        next++;
    return next - first;
}

/* The largest value on the other ports of the member's host and model; NAN if they have none. */
static double best_sibling(const struct monitor_judge *judge, const struct member *member,
                           double (*value)(const struct monitor_port *))
{
    const struct monitor_port *port = member->port;
    double best = NAN;
    size_t i = member->index;

    while (i && judge->ports[i - 1]->row.host == port->row.host)
        i--;
    for (; i < judge->port_count && judge->ports[i]->row.host == port->row.host; i++)
        if (judge->ports[i] != port && !strcmp(judge->ports[i]->model, port->model))
            best = fmax(best, value(judge->ports[i]));
    return best;
}

/*
 * Marks the members whose value is rare. A large minority is a second kind of host, unless it is
 * just two ports, or their hosts also have ports of the usual kind.
 */
static void mark_rare(const struct monitor_judge *judge, struct member *group, size_t size,
                      bool rail, double (*value)(const struct monitor_port *))
{
    size_t most = 0;
    double usual = NAN;

    for (size_t i = 0, length; i < size; i += length) {
        length = run_length(&group[i], group + size, true);
        if (length >= most) {
            most = length;
            usual = group[i].value;
        }
    }
    for (size_t i = 0, length; i < size; i += length) {
        length = run_length(&group[i], group + size, true);
        for (struct member *member = &group[i]; member < &group[i + length]; member++)
            if (!member->judged && member->value != usual &&
                (length == 1 || length * 3 <= most ||
                 (rail && length * 2 <= most &&
                  (length == 2 || best_sibling(judge, member, value) >= usual))))
                member->usual = usual;
    }
}

/* Up and down */

static double up_of(const struct monitor_port *port)
{
    return port->fact[MONITOR_UP];
}

/* A rail that most hosts leave down is not cabled, and so is many an adapter's second port. */
static void judge_up(const struct monitor_judge *judge UTIL_UNUSED, struct member *group,
                     size_t size, bool rail)
{
    size_t down = group->value ? 0 : run_length(group, group + size, true);

    for (size_t i = 0; i < down; i++)
        if (!group[i].judged && down * (rail ? 2 : 4) <= size)
            group[i].usual = 1;
}

static bool all_are_down(const struct monitor_judge *judge)
{
    for (size_t i = 0; i < judge->port_count; i++)
        if (judge->ports[i]->source != MONITOR_SFLOW && up_of(judge->ports[i]) != 0)
            return false;
    return true;
}

static void report_down(struct monitor_judge *judge, const struct member *member)
{
    double state = member->port->fact[MONITOR_STATE];
    const char *text = state == 2 || state == 3 ? "link not active: no subnet manager has set it up"
                       : member->usual == 1     ? "link down, while its peers are up"
                       : member->port->fact[MONITOR_WAS_UP] == 1 ? "link down, and it was up"
                       : judge->all_down ? "link down, and no other port is up"
                                         : NULL;

    if (member->value)
        return;
    if (text)
        monitor_report(judge, member->port, MONITOR_FAULT_DOWN, 88, 1, monitor_format("%s", text));
    member->port->uncabled = !text;
}

/* The link's rate. A port that is down has no settled one. */

static bool lacks_a_leg(const struct monitor_port *port)
{
    return port->fact[MONITOR_BOND_LEGS_UP] < port->fact[MONITOR_BOND_LEGS];
}

static double rate_of(const struct monitor_port *port)
{
    double rate = port->fact[MONITOR_LINK_RATE];

    return up_of(port) == 0 || lacks_a_leg(port) || rate <= 0 ? NAN : rate;
}

static void judge_rate(const struct monitor_judge *judge, struct member *group, size_t size,
                       bool rail)
{
    mark_rare(judge, group, size, rail, rate_of);
}

static void report_rate(struct monitor_judge *judge, const struct member *member)
{
    if (member->value < member->usual)
        monitor_report(judge, member->port, MONITOR_FAULT_SINGLE,
                       75 + 10 * (1 - member->value / member->usual), 1,
                       monitor_format("slow link: %g Gb/s where its peers have %g",
                                      member->value * 8e-9, member->usual * 8e-9));
}

/* The RDMA MTU. On InfiniBand the interface's MTU is that of IPoIB alone. */

static double mtu_of(const struct monitor_port *port)
{
    if (up_of(port) == 0 || !strcmp(port->link_layer, "InfiniBand"))
        return NAN;
    return port->source == MONITOR_VERBENA ? port->fact[MONITOR_RDMA_MTU]
                                           : monitor_roce_mtu(port->fact[MONITOR_MTU]);
}

static void judge_mtu(const struct monitor_judge *judge, struct member *group, size_t size,
                      bool rail)
{
    mark_rare(judge, group, size, rail, mtu_of);
}

static void report_mtu(struct monitor_judge *judge, const struct member *member)
{
    char interface[48] = "";

    if (isnan(member->usual))
        return;
    if (!isnan(member->port->fact[MONITOR_MTU]))
        snprintf(interface, sizeof(interface), " (its interface has %.0f)",
                 member->port->fact[MONITOR_MTU]);
    monitor_report(judge, member->port, MONITOR_FAULT_SINGLE, 76, 1,
                   monitor_format("wrong MTU: %.0f for RDMA where its peers have %.0f%s",
                                  member->value, member->usual, interface));
}

/* PCIe, in transfers a second over all lanes. Where one factor is unknown, the other decides. */

static double pcie_of(const struct monitor_port *port)
{
    double lanes = port->fact[MONITOR_PCIE_LANES], speed = port->fact[MONITOR_PCIE_RATE];

    return up_of(port) == 0 || (isnan(lanes) && isnan(speed)) ? NAN
                                                              : fmax(lanes, 1) * fmax(speed, 1);
}

static void judge_pcie(const struct monitor_judge *judge, struct member *group, size_t size,
                       bool rail)
{
    mark_rare(judge, group, size, rail, pcie_of);
}

/* An adapter in a lesser slot is no fault while the slot can carry the link, and its peers are
 * alike. */
static void report_pcie(struct monitor_judge *judge, const struct member *member)
{
    const double *fact = member->port->fact;
    double lanes = fact[MONITOR_PCIE_LANES], speed = fact[MONITOR_PCIE_RATE];
    double bytes = lanes * speed * (speed < 8e9 ? 0.8 : 128.0 / 130) / 8;
    bool narrow = lanes < fact[MONITOR_PCIE_MAX_LANES], slow = speed < fact[MONITOR_PCIE_MAX_RATE];
    bool odd = member->value < member->usual;
    char width[48] = "", rate[64] = "";

    if (!odd && (!(narrow || slow) || bytes >= fact[MONITOR_LINK_RATE]))
        return;
    if (!narrow && !slow) {
        monitor_report(judge, member->port, MONITOR_FAULT_SINGLE, 75, 1,
                       monitor_format("slow or narrow PCIe link: %.0f%% of what its peers have",
                                      100 * member->value / member->usual));
        return;
    }
    double part = (narrow ? lanes / fact[MONITOR_PCIE_MAX_LANES] : 1) *
                  (slow ? speed / fact[MONITOR_PCIE_MAX_RATE] : 1);
    if (narrow)
        snprintf(width, sizeof(width), "x%.0f of x%.0f%s", lanes, fact[MONITOR_PCIE_MAX_LANES],
                 slow ? ", " : "");
    if (slow)
        snprintf(rate, sizeof(rate), "%g of %g GT/s", speed / 1e9,
                 fact[MONITOR_PCIE_MAX_RATE] / 1e9);
    monitor_report(judge, member->port, odd ? MONITOR_FAULT_SINGLE : MONITOR_FAULT_PCIE_LINK,
                   75 + 10 * (1 - part), 1 / part,
                   monitor_format("%s PCIe link: %s%s", narrow ? "narrow" : "slow", width, rate));
}

/* Load, as a share of the link's rate. An unknown one is not idleness. */

static double load_of(const struct monitor_port *port)
{
    const double *rate = port->row.rate;

    if (isnan(rate[MONITOR_tx_bytes]) || isnan(rate[MONITOR_rx_bytes]))
        return NAN;
    return fmax(rate[MONITOR_tx_bytes], rate[MONITOR_rx_bytes]) / rate_of(port);
}

static double bytes_of(const struct member *member)
{
    return member->value * rate_of(member->port);
}

/*
 * A job loads a host's rails evenly, however much its hosts differ. Where the rail's busy hosts
 * show that, the few whose port carries under half as much as their best one are stragglers.
 */
static void judge_balance(const struct monitor_judge *judge, struct member *group, size_t size)
{
    size_t even = 0, uneven = 0;
    const struct member *least = NULL; /* of the even ones */

    for (size_t i = 0; i < size; i++) {
        double best = best_sibling(judge, &group[i], load_of);

        if (!(best >= BUSY))
            continue;
        if (fabs(group[i].value / best - 1) > EVEN)
            uneven++;
        else if (!even++)
            least = &group[i];
    }
    if (even < 2 || uneven > UTIL_MAX(UTIL_MIN(even / 2, 2), even / 10))
        return;
    for (struct member *member = group; member < least; member++) {
        double best = best_sibling(judge, member, load_of);

        if (best >= BUSY && member->value < best / 2 && bytes_of(member) < bytes_of(least) / 2 &&
            rate_of(member->port) == rate_of(least->port) &&
            !strcmp(member->port->model, least->port->model))
            member->usual = bytes_of(least);
    }
}

/*
 * The ports of one job carry nearly the same. Where a rail's busy ports do, a few that carry under
 * half as much are stragglers. So is an idle one, if its host takes part on another rail.
 */
static void judge_load(const struct monitor_judge *judge, struct member *group, size_t size,
                       bool rail UTIL_UNUSED)
{
    size_t idle = 0, behind = 0, alike = 0, absent = 0;

    while (idle < size && group[idle].value < IDLE)
        idle++;
    if (idle == size)
        return;
    judge_balance(judge, group, size);
    const struct member *median = &group[idle + (size - idle) / 2];
    while (group[idle + behind].value < median->value / 2)
        behind++;
    size_t peers = size - idle - behind;
    /* Among few ports, unrelated loads are alike by chance. */
    double tolerance = fmin(0.025 * (double)peers, 0.25);
    for (size_t i = idle + behind; i < size; i++)
        alike += fabs(group[i].value / median->value - 1) <= tolerance;
    if (median->value < BUSY || peers < 3 || alike * 10 < peers * 9)
        return;
    size_t few = UTIL_MAX(peers / 10, 1);
    for (size_t i = idle; behind <= few && i < idle + behind; i++)
        if (bytes_of(&group[i]) < bytes_of(median) / 2)
            group[i].usual = bytes_of(median);
    for (size_t i = 0; i < idle; i++)
        absent += best_sibling(judge, &group[i], load_of) >= median->value * (1 - tolerance);
    for (size_t i = 0; absent == 1 && i < idle; i++)
        if (best_sibling(judge, &group[i], load_of) >= median->value * (1 - tolerance))
            group[i].usual = bytes_of(median);
}

static void report_load(struct monitor_judge *judge, const struct member *member)
{
    if (!isnan(member->usual))
        monitor_report(judge, member->port, MONITOR_FAULT_SINGLE,
                       40 - 4 * bytes_of(member) / member->usual, 1,
                       monitor_format("straggler: carries %.0f Gb/s where its peers carry %.0f",
                                      bytes_of(member) * 8e-9, member->usual * 8e-9));
}

static void judge_groups(const struct monitor_judge *judge, const struct setting *setting,
                         struct member *members, size_t count, bool rail)
{
    qsort(members, count, sizeof(*members), compare_members);
    for (size_t i = 0, size; i < count; i += size) {
        size = run_length(&members[i], members + count, false);
        if (size < (rail ? 2 : setting->least_model))
            continue;
        setting->judge(judge, &members[i], size, rail);
        for (size_t j = i; j < i + size; j++)
            members[j].judged = true;
    }
}

static void judge_setting(struct monitor_judge *judge, const struct setting *setting)
{
    struct member *members = util_resize(NULL, judge->port_count, sizeof(*members));
    size_t count = 0;
    bool any_alone = false;

    for (size_t i = 0; i < judge->port_count; i++) {
        struct monitor_port *port = judge->ports[i];
        double value = setting->value(port);

        /* A switch's ports differ by design. */
        if (port->source != MONITOR_SFLOW && !isnan(value))
            members[count++] = (struct member){
                monitor_key_text(monitor_rail_key(port), setting->by_model ? port->model : ""),
                value,
                port,
                i,
                NAN,
                false};
    }
    judge_groups(judge, setting, members, count, true);
    for (size_t i = 0; i < count; i++) {
        members[i].group = monitor_key_text(members[i].port->source, members[i].port->model);
        any_alone |= !members[i].judged;
    }
    if (any_alone && setting->least_model)
        judge_groups(judge, setting, members, count, false);
    for (size_t i = 0; i < count; i++)
        setting->report(judge, &members[i]);
    free(members);
}

void monitor_judge_links(struct monitor_judge *judge)
{
    static const struct setting settings[] = {
        {up_of, true, 4, judge_up, report_down},      {rate_of, true, 2, judge_rate, report_rate},
        {mtu_of, false, 3, judge_mtu, report_mtu},    {pcie_of, true, 2, judge_pcie, report_pcie},
        {load_of, false, 0, judge_load, report_load},
    };

    judge->all_down = all_are_down(judge);
    for (size_t i = 0; i < UTIL_COUNT(settings); i++)
        judge_setting(judge, &settings[i]);
    for (size_t i = 0; i < judge->port_count; i++) {
        struct monitor_port *port = judge->ports[i];

        if (lacks_a_leg(port) && up_of(port) != 0)
            monitor_report(judge, port, MONITOR_FAULT_LEG_DOWN, 82, 1,
                           monitor_format("a leg of its bond is down: %.0f of %.0f are up",
                                          port->fact[MONITOR_BOND_LEGS_UP],
                                          port->fact[MONITOR_BOND_LEGS]));
    }
}
