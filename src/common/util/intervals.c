#include "common/util/intervals.h"

#include "common/util/hash.h"

/* The depth of a treap, and so that of the recursion, is logarithmic. */
/* NOLINTBEGIN(misc-no-recursion) */

static uint64_t priority(const struct util_interval *node)
{
    return util_mix(0, (uintptr_t)node);
}

static bool follows(const struct util_interval *a, const struct util_interval *b)
{
    if (a->start != b->start)
        return a->start > b->start;
    return a->end != b->end ? a->end > b->end : (uintptr_t)a > (uintptr_t)b;
}

static struct util_interval *refresh(struct util_interval *node)
{
    node->highest_end = node->end;
    for (int side = 0; side < 2; side++)
        if (node->child[side])
            node->highest_end = UTIL_MAX(node->highest_end, node->child[side]->highest_end);
    return node;
}

static struct util_interval *insert(struct util_interval *root, struct util_interval *node)
{
    if (!root)
        return node;
    bool side = follows(node, root);
    struct util_interval *child = root->child[side] = insert(root->child[side], node);

    root->highest_end = UTIL_MAX(root->highest_end, node->end);
    if (child != node || priority(child) <= priority(root))
        return root;
    root->child[side] = child->child[!side];
    child->child[!side] = refresh(root);
    return refresh(child);
}

static struct util_interval *join(struct util_interval *low, struct util_interval *high)
{
    if (!low || !high)
        return low ? low : high;
    if (priority(low) > priority(high)) {
        low->child[1] = join(low->child[1], high);
        return refresh(low);
    }
    high->child[0] = join(low, high->child[0]);
    return refresh(high);
}

static struct util_interval *erase(struct util_interval *root, const struct util_interval *node)
{
    if (root == node)
        return join(root->child[0], root->child[1]);
    bool side = follows(node, root);
    root->child[side] = erase(root->child[side], node);
    return root->highest_end == node->end ? refresh(root) : root;
}

struct util_interval *util_intervals_next(struct util_interval *set, uintptr_t start, uintptr_t end,
                                          const struct util_interval *after)
{
    for (struct util_interval *node = set; node && node->highest_end > start;
         node = node->child[1]) {
        if (after && !follows(node, after))
            continue;
        struct util_interval *found = util_intervals_next(node->child[0], start, end, after);

        if (found || node->start >= end)
            return found;
        if (node->end > start)
            return node;
    }
    return NULL;
}

/* NOLINTEND(misc-no-recursion) */

void util_intervals_add(struct util_interval **set, struct util_interval *node)
{
    node->child[0] = node->child[1] = NULL;
    node->highest_end = node->end;
    *set = insert(*set, node);
}

void util_intervals_remove(struct util_interval **set, const struct util_interval *node)
{
    *set = erase(*set, node);
}

struct util_interval *util_intervals_find(struct util_interval *set, uintptr_t start, uintptr_t end)
{
    while (set && (set->start != start || set->end != end))
        set = set->child[set->start != start ? start > set->start : end > set->end];
    return set;
}
