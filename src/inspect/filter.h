/* Filters: libpcap's language, with words for RDMA added. docs/commands/dump.md has the grammar. */
#pragma once

#include "inspect/decode/event.h"

struct inspect_filter;

/* Joins the words as tcpdump does. No words, or only blanks, give a filter that passes all. */
struct inspect_filter *inspect_filter_parse(char *const *words, int count,
                                            struct inspect_problem *problem);
void inspect_filter_free(struct inspect_filter *filter);

/* Checks that libpcap can apply its part to this link type. */
bool inspect_filter_check(struct inspect_filter *filter, int link, struct inspect_problem *problem);

bool inspect_filter_passes(struct inspect_filter *filter, const struct inspect_event *event);
bool inspect_filter_names_pauses(const struct inspect_filter *filter);

/* Promises events with their `resend` and `gap` set. Returns whether the filter asks for them. */
bool inspect_filter_take_marks(struct inspect_filter *filter);

/* False if it can pass no resend and no gap between the event's hosts, in either direction. */
bool inspect_filter_needs_marks(const struct inspect_filter *filter,
                                const struct inspect_event *event);

/* The whole filter, if it is all libpcap's; else NULL. */
const char *inspect_filter_for_kernel(const struct inspect_filter *filter);
