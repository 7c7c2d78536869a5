/* The live view's state, which screen.c changes and paint.c draws. */
#pragma once

#include "monitor/sources/watch.h"
#include "monitor/views/views.h"

/* A place that the user has gone to. It names rows by key, since snapshots come and go. */
struct monitor_page {
    enum monitor_view view;
    bool has_host, has_process, has_job, has_selection;
    uint64_t host, selection;
    struct monitor_owner owner; /* the process or the job */
    const char *sort;           /* a column's title, or NULL for the view's own order */
    bool reverse;
    char filter[64];
};

struct monitor_screen {
    const struct monitor_watch *watch;
    struct monitor_snapshot *snapshot; /* NULL until the first has come */
    struct monitor_history history;
    struct monitor_page page;
    struct monitor_scope scope;
    struct monitor_table table;
    struct monitor_table below; /* the next level down, shown where there is room */
    size_t cursor, first_shown;
    bool paused, typing, helping;
};

void monitor_paint_start(void);
void monitor_paint(struct monitor_screen *screen);

/* How many of the table's lines fit on the terminal. */
int monitor_paint_room(void);
