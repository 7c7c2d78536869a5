/* A circular, doubly linked list whose nodes live inside their owners. A head is a node too. */
#pragma once

#include "common/util/base.h"

struct util_list {
    struct util_list *next, *prev;
};

static inline void util_list_init(struct util_list *node)
{
    node->next = node->prev = node;
}

/* For a head: the list has no members. For a member's node: it is in no list. */
static inline bool util_list_empty(const struct util_list *node)
{
    return node->next == node;
}

static inline void util_list_append(struct util_list *head, struct util_list *node)
{
    node->prev = head->prev;
    node->next = head;
    head->prev->next = node;
    head->prev = node;
}

/* Leaves the node initialised, so removing it twice is harmless. */
static inline void util_list_remove(struct util_list *node)
{
    node->prev->next = node->next;
    node->next->prev = node->prev;
    util_list_init(node);
}

#define util_list_first(head, type, member) UTIL_CONTAINER((head)->next, type, member)

/* The owner of `node`, or NULL at the head. */
static inline void *util_list_owner(const struct util_list *head, struct util_list *node,
                                    size_t offset)
{
    return node == head ? NULL : (char *)node - offset;
}

/* Declares `item`. The body may remove and free `item`, but no other member. */
#define util_list_for_each(item, head, type, member)                                               \
    for (__typeof__(type) *(item) = util_list_owner(head, (head)->next, offsetof(type, member)),   \
                          *item##_next;                                                            \
         (item) &&                                                                                 \
         (item##_next = util_list_owner(head, (item)->member.next, offsetof(type, member)), true); \
         (item) = item##_next)
