/* Which interface or address each of a run's devices gets. */
#include <stdio.h>
#include <stdlib.h>

#include "common/host/cluster.h"
#include "common/host/internal.h"

/* For each device that has an interface, its address when the run started; joined by commas. */
#define CHOICE_VARIABLE "VERBENA_INTERFACES"

struct plan {
    struct host_survey survey;
    struct host_share *shares;
    unsigned count;
};

static bool is_decided(const struct host_share *share)
{
    return share->home.ifindex;
}

static bool is_free(const struct plan *plan, const struct host_address *entry)
{
    bool loopback = host_is_loopback(&entry->address);

    for (const struct host_share *each = plan->shares; each < plan->shares + plan->count; each++)
        if (loopback
                ? util_address_equal(&each->home.address, &entry->address)
                : each->home.ifindex == entry->ifindex && !host_is_loopback(&each->home.address))
            return false;
    return true;
}

static void give_address(struct plan *plan, unsigned index, const struct in6_addr *address)
{
    const struct host_assigned *assigned = host_survey_find(&plan->survey, address);

    plan->shares[index] = (struct host_share){.kind = HOST_ONE_ADDRESS,
                                              .home = assigned ? host_fit_to_route(assigned)
                                                               : host_loopback_entry(address)};
}

/* The first device also gets what is left of loopback, so that `localhost` leads to it. */
static void give_interface(struct plan *plan, unsigned index, struct host_address home)
{
    plan->shares[index] = (struct host_share){HOST_ONE_INTERFACE, home, !index};
}

/* What the device had when its run or cluster started. */
static bool earlier_address(unsigned index, struct in6_addr *address)
{
    const char *list = getenv(CHOICE_VARIABLE) ?: "";
    char text[INET6_ADDRSTRLEN];

    if (host_cluster_self()) {
        *address = host_cluster_address((struct host_cluster_port){host_cluster_self(), index});
        return true;
    }
    for (; index && *list; list++)
        index -= *list == ',';
    snprintf(text, sizeof(text), "%.*s", (int)strcspn(list, ","), list);
    return util_address_parse(text, address) && !host_is_loopback(address);
}

/* A link that has gone down since then must not renumber the devices. */
static void give_as_before(struct plan *plan, unsigned index)
{
    struct in6_addr address;
    const struct host_assigned *assigned =
        earlier_address(index, &address) ? host_survey_find(&plan->survey, &address) : NULL;

    if (assigned && is_free(plan, &assigned->entry))
        give_interface(plan, index, host_fit_to_route(assigned));
}

/* The main address of the next interface that has a link and no device. */
static bool next_interface(const struct plan *plan, struct host_address *entry)
{
    const struct host_assigned *best = NULL, *end = plan->survey.addresses + plan->survey.count;

    *entry = host_survey_main(&plan->survey);
    if (!host_is_loopback(&entry->address) && is_free(plan, entry))
        return true;
    for (const struct host_assigned *each = plan->survey.addresses; each < end; each++)
        if (each->has_link && each->rank != HOST_RANK_LOOPBACK && is_free(plan, &each->entry) &&
            (!best || each->entry.ifindex < best->entry.ifindex))
            best = each;
    if (best)
        *entry = best->entry;
    return best;
}

/* Without an interface, device N gets 127.N.0.1, or the next such address that is free. */
static void give_next(struct plan *plan, unsigned index)
{
    struct host_address entry;

    if (next_interface(plan, &entry)) {
        give_interface(plan, index, entry);
        return;
    }
    struct in6_addr address = util_address_from_ipv4((uint8_t[]){127, (uint8_t)index, 0, 1});
    for (entry = host_loopback_entry(&address); !is_free(plan, &entry);)
        entry.address.s6_addr[13]++;
    if (index)
        give_address(plan, index, &entry.address);
    else
        give_interface(plan, index, entry);
}

struct host_share *host_plan_shares(unsigned count, const struct in6_addr wanted[])
{
    struct host_caller caller = host_enter();
    struct plan plan = {.shares = calloc(count, sizeof(*plan.shares))};

    plan.count = plan.shares ? count : 0;
    host_survey_take(&plan.survey);
    for (unsigned i = 0; i < plan.count; i++)
        if (!IN6_IS_ADDR_UNSPECIFIED(&wanted[i]))
            give_address(&plan, i, &wanted[i]);
    for (unsigned i = 0; i < plan.count; i++)
        if (!is_decided(&plan.shares[i]))
            give_as_before(&plan, i);
    for (unsigned i = 0; i < plan.count; i++)
        if (!is_decided(&plan.shares[i]))
            give_next(&plan, i);
    host_survey_free(&plan.survey);
    host_leave(caller);
    return plan.shares;
}

int host_export_shares(unsigned count, const struct in6_addr wanted[])
{
    if (count == 1)
        return 0;
    struct host_share *shares = host_plan_shares(count, wanted);
    char *text = calloc(count, INET6_ADDRSTRLEN + 1), *end = text;

    for (unsigned i = 0; shares && text && i < count; i++) {
        if (i)
            *end++ = ',';
        if (shares[i].kind == HOST_ONE_INTERFACE)
            end = stpcpy(end, util_address_text(&shares[i].home.address).text);
    }
    int error = shares && text && !setenv(CHOICE_VARIABLE, text, 1) ? 0 : -ENOMEM;
    free(shares);
    free(text);
    return error;
}
