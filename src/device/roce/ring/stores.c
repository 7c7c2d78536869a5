#include "device/roce/ring/stores.h"

#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum {
    LARGE = 8 * 1024,
    SAMPLE = 256 * 1024,
    LAPS_BETWEEN_TRIALS = 256,
};

void roce_stores_init(struct roce_stores *stores, uint32_t lap)
{
    *stores = (struct roce_stores){.lap = lap, .until_sample = 2 * lap /* past the page faults */};
}

/* A sample is complete: start a trial of the other way, or end one and keep the faster. */
static void decide(struct roce_stores *stores)
{
    uint64_t cost = stores->sample_cost;

    /* The reader pays for streaming too, so it has to win by a margin. */
    if (stores->streaming)
        cost += cost / 2;
    if (!stores->on_trial || cost >= stores->usual_cost)
        stores->streaming = !stores->streaming;
    stores->on_trial = !stores->on_trial;
    stores->usual_cost = cost;
    /* A change shows only once the memory has been written all round. */
    stores->until_sample = stores->lap * (stores->on_trial ? 1 : LAPS_BETWEEN_TRIALS);
    stores->sample_bytes = 0;
}

uint64_t roce_stores_begin(const struct roce_stores *stores)
{
    return stores->until_sample ? 0 : util_now();
}

void roce_stores_end(struct roce_stores *stores, uint64_t begun, uint32_t length)
{
    if (!begun) {
        stores->until_sample -= UTIL_MIN(stores->until_sample, length);
        return;
    }
    /* The fastest copy speaks for the sample, since any other may have been interrupted. */
    uint64_t cost = (util_now() - begun) * SAMPLE / length;

    if (!stores->sample_bytes || cost < stores->sample_cost)
        stores->sample_cost = cost;
    stores->sample_bytes += length;
    if (stores->sample_bytes >= SAMPLE)
        decide(stores);
}

struct stream_work {
    uint8_t *to;
    const struct iovec *from;
};

static void stream(void *argument)
{
    const struct stream_work *work = argument;
    const uint8_t *from = work->from->iov_base;
    size_t length = work->from->iov_len, at = 0;

#ifdef __SSE2__
    for (; at + 64 <= length; at += 64)
        for (size_t part = at; part < at + 64; part += 16)
            _mm_stream_si128((__m128i *)(work->to + part),
                             _mm_loadu_si128((const __m128i *)(from + part)));
    _mm_sfence(); /* the release that publishes the payload does not order these stores */
#endif
    memcpy(work->to + at, from + at, length - at);
}

bool roce_stores_gather(struct roce_stores *stores, uint8_t *to, const struct verbs_iov *from)
{
    uint32_t length = (uint32_t)from->iov[0].iov_len;

    if (from->count != 1 || length < LARGE)
        return verbs_gather(to, from);
    uint64_t begun = roce_stores_begin(stores);
    bool copied = stores->streaming ? verbs_guarded(stream, &(struct stream_work){to, from->iov})
                                    : verbs_gather(to, from);

    roce_stores_end(stores, begun, length);
    return copied;
}
