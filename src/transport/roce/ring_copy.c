/*
 * Copying large payloads into a ring. Where the reader shares our cache, plain stores are fastest.
 * Where it does not, each line has to be won back from the reader first, and stores that bypass the
 * caches are twice as fast. Processes move between CPUs, so the writer keeps timing both.
 */
#include "transport/roce/ring.h"

#ifdef __SSE2__
#include <emmintrin.h>
#include <string.h>

enum {
    LARGE = 8 * 1024,
    /* A change of method shows only once the ring has been written all round. */
    LAP = RING_DATA_SIZE,
    SAMPLE = RING_DATA_SIZE / 2,
    RUN = 64 * RING_DATA_SIZE, /* between two trials of the other method */
};

struct stream_work {
    uint8_t *to;
    const struct iovec *from;
};

/* `to` is aligned to a cache line. */
static void stream(void *argument)
{
    const struct stream_work *work = argument;
    const uint8_t *from = work->from->iov_base;
    size_t length = work->from->iov_len, at = 0;

    for (; at + 64 <= length; at += 64)
        for (size_t part = at; part < at + 64; part += 16)
            _mm_stream_si128((__m128i *)(work->to + part),
                             _mm_loadu_si128((const __m128i *)(from + part)));
    memcpy(work->to + at, from + at, length - at);
    _mm_sfence(); /* the release of the cell's stamp does not order these stores */
}

static bool copy(const struct ring_copier *copier, uint8_t *to, const struct verbs_pieces *from)
{
    return copier->streaming ? verbs_guarded(stream, &(struct stream_work){to, from->piece})
                             : verbs_gather(to, from);
}

/* A sample is complete: start a trial of the other method, or end one and keep the faster. */
static void decide(struct ring_copier *copier)
{
    uint64_t cost = copier->sample_time * LAP / copier->sample_bytes;

    /* The reader pays for streaming too, so it has to win by a margin. */
    if (copier->streaming)
        cost += cost / 2;
    if (!copier->on_trial || cost >= copier->usual_cost)
        copier->streaming = !copier->streaming;
    copier->on_trial = !copier->on_trial;
    copier->usual_cost = cost;
    copier->until_sample = copier->on_trial ? LAP : RUN;
    copier->sample_time = copier->sample_bytes = 0;
}

bool roce_ring_copy(struct ring_copier *copier, uint8_t *to, const struct verbs_pieces *from)
{
    uint32_t length = (uint32_t)from->piece[0].iov_len;

    if (from->count != 1 || length < LARGE)
        return verbs_gather(to, from);
    if (copier->until_sample) {
        copier->until_sample -= UTIL_MIN(copier->until_sample, length);
        return copy(copier, to, from);
    }
    uint64_t start = util_now();
    bool copied = copy(copier, to, from);

    copier->sample_time += util_now() - start;
    copier->sample_bytes += length;
    if (copier->sample_bytes >= SAMPLE)
        decide(copier);
    return copied;
}

#else

bool roce_ring_copy(struct ring_copier *copier UTIL_UNUSED, uint8_t *to,
                    const struct verbs_pieces *from)
{
    return verbs_gather(to, from);
}

#endif
