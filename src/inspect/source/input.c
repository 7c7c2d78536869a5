#include "inspect/source/input.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#define BUFFER_SIZE (128 * 1024)

struct descriptor {
    struct inspect_input input;
    int fd;
    const struct inspect_idle *idle; /* NULL for a regular file, which never makes us wait */
};

static size_t read_descriptor(struct inspect_input *input, uint8_t *out, size_t size)
{
    const struct descriptor *descriptor = (struct descriptor *)input;

    for (;;) {
        if (descriptor->idle)
            inspect_wait(descriptor->fd, descriptor->idle);
        if (inspect_interrupted)
            return 0;

        ssize_t count = read(descriptor->fd, out, size);

        if (count >= 0)
            return (size_t)count;
        if (errno != EINTR && errno != EAGAIN) {
            input->fault->error = errno;
            return 0;
        }
    }
}

struct inspect_input *inspect_input_open(int fd, const struct inspect_idle *idle,
                                         struct inspect_input_fault *fault)
{
    struct descriptor *descriptor = util_allocate(sizeof(*descriptor));
    struct stat status;

    descriptor->input = (struct inspect_input){.read = read_descriptor, .fault = fault};
    descriptor->fd = fd;
    descriptor->idle = !fstat(fd, &status) && S_ISREG(status.st_mode) ? NULL : idle;
    return &descriptor->input;
}

void inspect_input_close(struct inspect_input *input)
{
    for (struct inspect_input *below; input; input = below) {
        below = input->below;
        if (input->close)
            input->close(input);
        free(input->buffer);
        free(input);
    }
}

bool inspect_input_fill(struct inspect_input *input, size_t count)
{
    if (count > input->capacity) {
        input->capacity = count + BUFFER_SIZE;
        input->buffer = util_resize(input->buffer, input->capacity, 1);
    }
    input->end -= input->start;
    memmove(input->buffer, input->buffer + input->start, input->end);
    input->start = 0;
    while (input->end < count && !input->ended) {
        size_t more = input->read(input, input->buffer + input->end, input->capacity - input->end);

        input->end += more;
        input->ended = !more;
    }
    return input->end >= count;
}
