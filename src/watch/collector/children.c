/* What the program has left running. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/memory.h"
#include "common/util/proc.h"
#include "watch/collector/internal.h"

#define CHILDREN "/proc/thread-self/children"

/* Returns 0 at the end. */
static unsigned long next_child(FILE *list)
{
    char number[16];

    return list && fscanf(list, "%15s", number) == 1 ? strtoul(number, NULL, 10) : 0;
}

void collector_note_children(struct util_table *earlier)
{
    FILE *list = fopen(CHILDREN, "re");

    for (unsigned long pid; (pid = next_child(list));)
        util_put(earlier, pid, earlier);
    if (list)
        fclose(list);
}

unsigned collector_count_children(const struct util_table *earlier, char *example, size_t size)
{
    FILE *list = fopen(CHILDREN, "re");
    unsigned count = 0;
    char name[32];

    for (unsigned long pid; (pid = next_child(list));) {
        util_read_file(name, sizeof(name), "/proc/%lu/comm", pid);
        if (!util_table_get(earlier, pid) && strcmp(name, "verbena-broker") != 0 && !count++)
            snprintf(example, size, "%s (pid %lu)", name, pid);
    }
    if (list)
        fclose(list);
    return count;
}
