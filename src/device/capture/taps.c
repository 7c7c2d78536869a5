/* Frames for sniffers. A sniffer that falls behind loses frames, and never holds up a program. */
#include <pthread.h>
#include <string.h>
#include <sys/stat.h>

#include "common/util/sys.h"
#include "device/capture/internal.h"

enum {
    MAX_TAPS = 16,
};

static struct tap {
    int socket, drops;
    ino_t inode;
} taps[MAX_TAPS];

unsigned capture_tap_count;

static struct {
    size_t used;
    uint64_t frames;
    uint8_t bytes[CAPTURE_TAP_MESSAGE];
} message;

static void close_tap(struct tap *tap)
{
    util_close(&tap->socket);
    util_close(&tap->drops);
}

/* The broker passes the taps to a child again if it uses the device. */
static void forked(void)
{
    while (capture_tap_count)
        close_tap(&taps[--capture_tap_count]);
    message.used = message.frames = 0;
    capture_update_active();
}

void capture_add_tap(int socket, int drops)
{
    static bool hooked;
    int saved = errno;
    struct stat status = {0};
    bool wanted = fstat(socket, &status) == 0 && capture_tap_count < MAX_TAPS;
    struct tap tap = {socket, drops, status.st_ino};

    if (!hooked)
        hooked = pthread_atfork(NULL, NULL, forked) == 0;
    errno = saved;
    for (unsigned i = 0; i < capture_tap_count; i++)
        wanted &= taps[i].inode != tap.inode;
    if (wanted)
        taps[capture_tap_count++] = tap;
    else
        close_tap(&tap);
    capture_update_active();
}

void capture_taps_flush(void)
{
    for (unsigned i = capture_tap_count; message.used && i-- > 0;) {
        long result =
            util_send(taps[i].socket, message.bytes, message.used, MSG_DONTWAIT | MSG_NOSIGNAL);

        if (result == -EAGAIN || result == -ENOBUFS || result == -ENOMEM) {
            util_write(taps[i].drops, &message.frames, sizeof(message.frames));
        } else if (result < 0) {
            close_tap(&taps[i]);
            taps[i] = taps[--capture_tap_count];
            capture_update_active();
        }
    }
    message.used = message.frames = 0;
}

void capture_taps_add(const void *headers, size_t header_length, const void *data, size_t length)
{
    uint32_t size = (uint32_t)(header_length + length);

    if (message.used + sizeof(size) + size > sizeof(message.bytes))
        capture_taps_flush();

    uint8_t *at = mempcpy(message.bytes + message.used, &size, sizeof(size));

    memcpy(mempcpy(at, headers, header_length), data, length);
    message.used += sizeof(size) + size;
    message.frames++;
}
