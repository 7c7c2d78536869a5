/* Frames for sniffers. A sniffer that falls behind loses frames, and never holds up a program. */
#include <string.h>
#include <sys/stat.h>

#include "common/host/host.h"
#include "common/util/sys.h"
#include "device/capture/internal.h"

static void close_tap(struct capture_tap *tap)
{
    util_close(&tap->socket);
    util_close(&tap->drops);
}

void capture_taps_close(void)
{
    while (capture.tap_count)
        close_tap(&capture.taps[--capture.tap_count]);
    capture.message.used = capture.message.frames = 0;
    capture_update_active();
}

void capture_add_tap(int socket, int drops)
{
    UTIL_KEEP_ERRNO;
    struct stat status = {0};
    bool wanted = fstat(socket, &status) == 0 && capture.tap_count < CAPTURE_MAX_TAPS;
    struct capture_tap tap = {socket, drops, status.st_ino};

    for (unsigned i = 0; i < capture.tap_count; i++)
        wanted &= capture.taps[i].inode != tap.inode;
    if (wanted)
        capture.taps[capture.tap_count++] = tap;
    else
        close_tap(&tap);
    capture_update_active();
}

void capture_taps_flush(void)
{
    for (unsigned i = capture.tap_count; capture.message.used && i-- > 0;) {
        long result = util_send(capture.taps[i].socket, capture.message.bytes, capture.message.used,
                                MSG_DONTWAIT | MSG_NOSIGNAL);

        if (result == -EAGAIN || result == -ENOBUFS || result == -ENOMEM) {
            util_write(capture.taps[i].drops, &capture.message.frames,
                       sizeof(capture.message.frames));
        } else if (result < 0) {
            close_tap(&capture.taps[i]);
            capture.taps[i] = capture.taps[--capture.tap_count];
            capture_update_active();
        }
    }
    capture.message.used = capture.message.frames = 0;
}

void capture_taps_add(const struct verbena_route *route, const void *headers, size_t header_length,
                      const void *data, size_t length)
{
    struct capture_tap_frame frame = {
        .length = (uint32_t)(header_length + length),
        .later_device =
            !host_first_list_has(&route->source) && !host_first_list_has(&route->destination),
        .source = route->source,
        .destination = route->destination,
    };
    size_t size = sizeof(frame) + frame.length;

    if (capture.message.used + size > sizeof(capture.message.bytes))
        capture_taps_flush();

    uint8_t *at = mempcpy(capture.message.bytes + capture.message.used, &frame, sizeof(frame));

    memcpy(mempcpy(at, headers, header_length), data, length);
    capture.message.used += size;
    capture.message.frames++;
}
