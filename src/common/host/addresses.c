/*
 * The lists of local addresses. One thread at a time changes them. Readers need no lock, since a
 * slot is one pointer and the entry that it points to is never changed or freed.
 */
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/host/cluster.h"
#include "common/host/internal.h"
#include "common/util/clock.h"

/* Look-ups of other hosts' addresses must not keep us listing interfaces. */
#define SCAN_INTERVAL (100 * UTIL_MS)

enum {
    FORMER_MAINS = 8,
};

struct entry {
    struct host_address address;
    struct entry *next;
};

struct host_list {
    struct host_share share;
    const struct host_address *_Atomic slots[HOST_MAX_ADDRESSES], *_Atomic main;
    const struct host_address *gone[HOST_MAX_ADDRESSES]; /* what a hole last held */
    atomic_uint count, changes;
    atomic_bool has_link;
};

static struct {
    struct host_list whole, *shares; /* the second are the devices', unless one has the whole */
    unsigned share_count;
    struct entry *entries;
    const struct host_address *_Atomic former_mains[FORMER_MAINS];
    unsigned next_former;
    _Atomic uint64_t scanned;
    _Atomic pid_t writer; /* a lock that a child finds free, since it holds its parent's pid */
} host;

/* Every address of 127.0.0.0/8 is local, whether or not lo lists it. */
static bool in_loopback_network(const struct in6_addr *address)
{
    return util_address_is_ipv4(address) && host_is_loopback(address);
}

static int index_of(const struct host_list *list, const struct in6_addr *address)
{
    for (unsigned i = 0, end = list->count; i < end; i++) {
        const struct host_address *slot = list->slots[i];

        if (slot && util_address_equal(&slot->address, address))
            return (int)i;
    }
    return -1;
}

static bool same_entry(const struct host_address *a, const struct host_address *b)
{
    return util_address_equal(&a->address, &b->address) && a->ifindex == b->ifindex &&
           !strcmp(a->interface, b->interface);
}

/* The lasting copy of an entry, or NULL for want of memory. */
static const struct host_address *keep(struct host_address address)
{
    for (const struct entry *entry = host.entries; entry; entry = entry->next)
        if (same_entry(&entry->address, &address) && entry->address.way_out == address.way_out)
            return &entry->address;
    struct entry *entry = malloc(sizeof(*entry));
    if (!entry)
        return NULL;
    address.mtu = host_link_mtu(&address);
    *entry = (struct entry){address, host.entries};
    host.entries = entry;
    return &entry->address;
}

/* Changing a list */

static void put(struct host_list *list, unsigned index, const struct host_address *entry)
{
    if (list->slots[index] == entry)
        return;
    list->gone[index] = list->slots[index];
    list->slots[index] = entry;
    if (!index && entry)
        list->main = entry;
    if (index >= list->count)
        list->count = index + 1;
    list->changes++;
}

/* The address's old place, or else the first hole, as in the kernel; or -1. */
static int place_for(const struct host_list *list, const struct in6_addr *address)
{
    /* Index 0 is not for loopback's addresses, nor for a family that its peers cannot answer. */
    bool may_lead =
        !host_is_loopback(address) &&
        util_address_is_ipv4(address) == util_address_is_ipv4(&list->share.home.address);
    int place = -1;

    for (unsigned i = !may_lead; i < HOST_MAX_ADDRESSES && i <= list->count; i++) {
        if (list->slots[i])
            continue;
        if (list->gone[i] && util_address_equal(&list->gone[i]->address, address))
            return (int)i;
        if (place < 0)
            place = (int)i;
    }
    return place;
}

static void add(struct host_list *list, struct host_address entry)
{
    int place = index_of(list, &entry.address) < 0 ? place_for(list, &entry.address) : -1;

    if (place >= 0)
        put(list, (unsigned)place, keep(entry));
}

static bool is_taken_alone(const struct in6_addr *address)
{
    for (unsigned i = 0; i < host.share_count; i++)
        if (host.shares[i].share.kind == HOST_ONE_ADDRESS &&
            util_address_equal(&host.shares[i].share.home.address, address))
            return true;
    return false;
}

static bool belongs(const struct host_list *list, const struct host_address *entry)
{
    if (list->share.kind == HOST_WHOLE)
        return true;
    if (list->share.kind == HOST_ONE_ADDRESS)
        return util_address_equal(&entry->address, &list->share.home.address);
    if (is_taken_alone(&entry->address))
        return false;
    if (host_is_loopback(&entry->address))
        return list->share.has_loopback;
    return !strcmp(entry->interface, list->share.home.interface);
}

static void drop_what_has_gone(struct host_list *list, const struct host_survey *survey)
{
    for (unsigned i = list->share.kind == HOST_WHOLE; i < list->count; i++) {
        const struct host_address *slot = list->slots[i];

        if (!slot || in_loopback_network(&slot->address))
            continue;
        const struct host_assigned *now = host_survey_find(survey, &slot->address);
        if (!now || !same_entry(&now->entry, slot))
            put(list, i, NULL);
    }
}

/* The main address stays for as long as it exists. One that stands in gives way to a better one. */
static void choose_main(struct host_list *list, const struct host_survey *survey)
{
    const struct host_address *old = list->main;
    const struct host_assigned *now = host_survey_find(survey, &old->address);
    const struct host_assigned *home = host_survey_find(survey, &list->share.home.address);

    if (in_loopback_network(&list->share.home.address))
        return;
    struct host_address best = home ? host_fit_to_route(home)
                               : now && !strcmp(old->interface, list->share.home.interface)
                                   ? *old
                                   : host_survey_main(survey);
    const struct host_address *entry = same_entry(old, &best) ? NULL : keep(best);
    if (!entry)
        return;
    if (!host_former_main(&old->address))
        host.former_mains[host.next_former++ % FORMER_MAINS] = old;
    put(list, 0, entry);
}

static void update(struct host_list *list, const struct host_survey *survey)
{
    const struct host_assigned *end = survey->addresses + survey->count;

    drop_what_has_gone(list, survey);
    if (list->share.kind == HOST_WHOLE)
        choose_main(list, survey);
    for (enum host_rank rank = 0; rank < HOST_RANKS; rank++)
        for (const struct host_assigned *each = survey->addresses; each < end; each++)
            if (each->rank == rank && belongs(list, &each->entry) &&
                (each->up || (list->share.kind != HOST_WHOLE && rank != HOST_RANK_LOOPBACK)))
                add(list, each->entry);
    list->has_link = in_loopback_network(&list->main->address) ||
                     host_survey_has_link(survey, list->main->interface);
}

static void begin(struct host_list *list, struct host_address home)
{
    home.mtu = host_link_mtu(&home);
    list->share.home = home;
    list->has_link = true;
    put(list, 0, &list->share.home);
}

/* It goes at the end and counts as no change, since the program's own look-up is the cause. */
static void add_unlisted(struct host_list *list, struct host_address entry)
{
    unsigned end = list->count;

    if (end == HOST_MAX_ADDRESSES || !belongs(list, &entry) || index_of(list, &entry.address) >= 0)
        return;
    list->slots[end] = keep(entry);
    list->count = end + 1;
}

/* Adds `wanted` too, if it is in 127.0.0.0/8: host names resolve to 127.0.1.1. */
static void scan(const struct in6_addr *wanted)
{
    struct host_caller caller = host_enter();
    struct host_survey survey;

    while (atomic_exchange(&host.writer, getpid()) == getpid())
        nanosleep(&(struct timespec){.tv_nsec = 50 * UTIL_US}, NULL);
    bool known = host_survey_take(&survey);
    if (!host.whole.count)
        begin(&host.whole, host_survey_main(&survey));
    for (unsigned i = 0; i <= host.share_count; i++) {
        struct host_list *list = i < host.share_count ? &host.shares[i] : &host.whole;

        if (known)
            update(list, &survey);
        if (wanted && in_loopback_network(wanted))
            add_unlisted(list, host_loopback_entry(wanted));
    }
    host_survey_free(&survey);
    host.scanned = util_now();
    host.writer = 0;
    host_leave(caller);
}

void host_rescan(void)
{
    scan(NULL);
}

static struct host_list *scanned(struct host_list *list)
{
    if (!host.scanned)
        scan(NULL);
    return list;
}

int host_share_out(unsigned count, const struct in6_addr wanted[], struct host_list *lists[])
{
    lists[0] = &host.whole;
    if (count == 1 && IN6_IS_ADDR_UNSPECIFIED(wanted) && !host_cluster_self())
        return 0;
    struct host_share *plan = host_plan_shares(count, wanted);

    host.shares = plan ? calloc(count, sizeof(*host.shares)) : NULL;
    host.share_count = host.shares ? count : 0;
    for (unsigned i = 0; i < host.share_count; i++) {
        lists[i] = &host.shares[i];
        lists[i]->share = plan[i];
        begin(lists[i], plan[i].home);
    }
    free(plan);
    host.scanned = 0;
    return host.shares ? 0 : -ENOMEM;
}

/* Reading a list */

struct host_list *host_whole(void)
{
    return &host.whole;
}

unsigned host_list_count(struct host_list *list)
{
    return scanned(list)->count;
}

const struct host_address *host_list_at(struct host_list *list, unsigned index)
{
    return index < host_list_count(list) ? list->slots[index] : NULL;
}

const struct host_address *host_list_main(struct host_list *list)
{
    return scanned(list)->main;
}

int host_list_index(struct host_list *list, const struct in6_addr *address)
{
    int index = index_of(scanned(list), address);

    if (index >= 0 || list->share.kind == HOST_ONE_ADDRESS || list->count == HOST_MAX_ADDRESSES)
        return index;
    struct host_address loopback = host_loopback_entry(address);
    if (in_loopback_network(address) ? belongs(list, &loopback)
                                     : util_now() - host.scanned > SCAN_INTERVAL)
        scan(address);
    return index_of(list, address);
}

const struct in6_addr *host_list_only(const struct host_list *list)
{
    return list->share.kind == HOST_ONE_ADDRESS ? &list->share.home.address : NULL;
}

const struct in6_addr *host_list_mark(const struct host_list *list)
{
    return host.share_count < 2 || list->share.has_loopback ? NULL : &list->share.home.address;
}

bool host_list_has_link(struct host_list *list)
{
    return scanned(list)->has_link;
}

unsigned host_list_changes(struct host_list *list)
{
    return scanned(list)->changes;
}

/* The host as a whole */

const struct in6_addr *host_confined(void)
{
    return host.share_count == 1 ? host_list_only(host.shares) : NULL;
}

bool host_first_list_has(const struct in6_addr *address)
{
    return host.share_count < 2 || index_of(host.shares, address) >= 0;
}

const struct host_address *host_find(const struct in6_addr *address)
{
    if (index_of(scanned(&host.whole), address) < 0)
        scan(address);
    int index = index_of(&host.whole, address);
    return index < 0 ? NULL : host.whole.slots[index];
}

bool host_has_address(const struct in6_addr *address)
{
    struct host_caller caller = host_enter();
    struct host_survey survey;

    host_survey_take(&survey);
    bool found = in_loopback_network(address) || host_survey_find(&survey, address);
    host_survey_free(&survey);
    host_leave(caller);
    return found;
}

const struct host_address *host_former_main(const struct in6_addr *address)
{
    for (unsigned i = 0; i < FORMER_MAINS; i++) {
        const struct host_address *former = host.former_mains[i];

        if (!former)
            break;
        if (util_address_equal(&former->address, address))
            return util_address_equal(&host.whole.main->address, address) ? NULL : former;
    }
    return NULL;
}

bool host_has_lost(const struct in6_addr *address)
{
    return !host.share_count && host_former_main(address) && index_of(&host.whole, address) < 0;
}

bool host_is_local(const struct in6_addr *address)
{
    for (unsigned i = 0; i < host.share_count; i++)
        if (index_of(scanned(&host.shares[i]), address) >= 0)
            return true;
    return in_loopback_network(address) || host_list_index(&host.whole, address) >= 0 ||
           host_has_lost(address);
}
