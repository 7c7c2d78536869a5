/* Which frames of a stack are the program's. */
#include <fnmatch.h>
#include <string.h>

#include "watch/report/symbols.h"

static bool matches(const char *pattern, const char *text)
{
    return text && !fnmatch(pattern, text, 0);
}

/* The inline functions of the headers are known by their file, or without one by their name. */
static bool is_in_verb(const struct report_frame *frame)
{
    static const char *const libraries[] = {"*/libibverbs.so*", "*/librdmacm.so*",
                                            "*/libverbena-preload.so", "*/libverbena-check.so"};

    for (size_t i = 0; i < UTIL_COUNT(libraries); i++)
        if (matches(libraries[i], frame->library))
            return true;
    if (!frame->file)
        return matches("ibv_*", frame->function) || matches("__ibv_*", frame->function);
    return matches("*/infiniband/verbs.h", frame->file) ||
           matches("*/rdma/rdma_verbs.h", frame->file) ||
           matches("/usr/include/*bits/poll2.h", frame->file);
}

static bool is_in_libc(const struct report_frame *frame)
{
    return matches("*/libc.so*", frame->library) || matches("*/libasan.so*", frame->library);
}

/* Where the frames end that come before main or before a thread's function. */
static unsigned end_of_program(const struct report_stack *stack)
{
    unsigned end = stack->count;

    for (unsigned i = 0; i < stack->count; i++)
        if (matches("main", stack->frames[i].function))
            return i + 1;
    while (end && (is_in_libc(&stack->frames[end - 1]) || is_in_verb(&stack->frames[end - 1])))
        end--;
    return end ?: stack->count;
}

void report_stack_trim(struct report_stack *stack)
{
    unsigned first = 0;

    stack->count = end_of_program(stack);
    while (first + 1 < stack->count &&
           (is_in_verb(&stack->frames[first]) || is_in_libc(&stack->frames[first])))
        first++;
    stack->count -= first;
    memmove(stack->frames, stack->frames + first, stack->count * sizeof(*stack->frames));
}
