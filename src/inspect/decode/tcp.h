/* Puts TCP streams in order, through loss, reordering and repeats, and gives their iWARP events. */
#pragma once

#include "inspect/decode/cache.h"
#include "inspect/decode/event.h"

struct inspect_streams {
    inspect_event_handler *handler;
    void *context;
    /* Apart, so that a flood of other TCP cannot push iWARP connections out. */
    struct inspect_cache iwarp, others;
    size_t held_bytes;           /* in segments that wait behind holes */
    size_t searching_bytes;      /* in the framers of `others` */
    size_t unfinished_bytes;     /* in the framers of `iwarp` */
    struct util_list unfinished; /* those that hold any, least recently used first */
};

void inspect_streams_init(struct inspect_streams *streams, inspect_event_handler *handler,
                          void *context);

/* `event` has the frame and the hosts. */
void inspect_streams_see(struct inspect_streams *streams, const struct inspect_event *event);
void inspect_streams_finish(struct inspect_streams *streams);
