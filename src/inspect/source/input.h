/* A capture file's bytes, buffered, with any compression or archive around them undone. */
#pragma once

#include "inspect/source/source.h"

/* Why bytes ran out, if not because the file ended in order. All layers share one. */
struct inspect_input_fault {
    int error;        /* an errno from reading */
    bool cut;         /* compressed data ends too soon */
    char damage[200]; /* what else is wrong with it */
    bool second;      /* an archive holds another capture */
};

/* One layer: the file itself, or what the layer `below` unpacks to. */
struct inspect_input {
    /* Returns 0 at the end. */
    size_t (*read)(struct inspect_input *input, uint8_t *out, size_t size);
    void (*close)(struct inspect_input *input); /* or NULL */
    struct inspect_input *below;
    struct inspect_input_fault *fault;

    uint8_t *buffer;
    size_t capacity;
    size_t start, end; /* of the unread bytes */
    bool ended;
};

/* Reads `fd`, which stays the caller's. `idle` is called before a wait. */
struct inspect_input *inspect_input_open(int fd, const struct inspect_idle *idle,
                                         struct inspect_input_fault *fault);
void inspect_input_close(struct inspect_input *input);

/* Reads until `count` bytes are unread, or there are no more. Returns whether there are enough. */
bool inspect_input_fill(struct inspect_input *input, size_t count);

static inline size_t inspect_input_left(const struct inspect_input *input)
{
    return input->end - input->start;
}

/* The next `count` bytes, which last until the next call; NULL if there are fewer. */
static inline const uint8_t *inspect_input_peek(struct inspect_input *input, size_t count)
{
    if (UTIL_UNLIKELY(inspect_input_left(input) < count) && !inspect_input_fill(input, count))
        return NULL;
    return input->buffer + input->start;
}

/* The same, and steps over them. */
static inline const uint8_t *inspect_input_take(struct inspect_input *input, size_t count)
{
    const uint8_t *bytes = inspect_input_peek(input, count);

    input->start += bytes ? count : 0;
    return bytes;
}

/*
 * unpack.c. Adds layers until the next bytes start a capture, or are packed in no known way.
 * Returns the top one, whose closing closes all.
 */
struct inspect_input *inspect_input_unpack(struct inspect_input *input);
