/* A small HTTP server whose pages are slow to write, and whose clients may be slow to read. */
#pragma once

#include <stdio.h>

struct monitor_route {
    const char *path;
    const char *type;
    /* Called from one thread, once for all the requests that came before the call. */
    void (*write)(void *context, FILE *out);
    /* Without `write`: an answer that is given at once, whatever `write` is waiting for. */
    const char *text;
    unsigned status;
};

/*
 * Takes over `listener`. The last of `routes` has no path, and answers all others; they must
 * outlive the server. Returns NULL if its threads cannot be started.
 */
struct monitor_web *monitor_web_start(int listener, const struct monitor_route *routes,
                                      void *context);
void monitor_web_stop(struct monitor_web *web);
