/* A link with no peer, for the iSER fuzz targets: it is fed PDUs, and finishes work when told. */
#pragma once

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "storage/iser/link.h"

static bool fake_progress(struct iser_link *link)
{
    return false;
}

static void fake_nothing(struct iser_link *link)
{
}

static void fake_free(struct iser_link *link)
{
    free(link);
}

static inline struct iser_link *fake_link(bool rdma)
{
    static const struct iser_link_ops ops = {.progress = fake_progress,
                                             .arm = fake_nothing,
                                             .flush = fake_nothing,
                                             .shut = fake_nothing,
                                             .free = fake_free};
    struct iser_link *link = calloc(1, sizeof(*link));

    iser_link_init(link, &ops);
    link->rdma = rdma;
    link->connected = true;
    link->local.ss_family = link->peer.ss_family = AF_INET;
    return link;
}

/* Finishes the queued work. Touching both ends of its data lets the sanitizer check them. */
static inline void fake_finish(struct iser_link *link)
{
    while (!link->error && !util_list_empty(&link->queued)) {
        struct iser_work *work = util_list_first(&link->queued, struct iser_work, node);
        volatile uint8_t *data = work->data;

        if (work->length)
            (void)(data[0] + data[work->length - 1]);
        iser_link_retire(link, work);
    }
}

/*
 * Hands the owner the next PDU of the input, and returns how many bytes that took; 0 at the end.
 * For iSER, each message comes after two bytes of length.
 */
static inline size_t fake_feed(struct iser_link *link, const uint8_t *data, size_t size)
{
    struct iser_pdu pdu;
    const char *fault;

    if (link->error || size < 2)
        return 0;
    if (!link->rdma) {
        long taken = iser_pdu_from_stream(&pdu, data, size, link->digests, &fault);

        if (taken <= 0)
            return 0;
        link->handler->received(link->owner, &pdu);
        return (size_t)taken;
    }
    size_t length = UTIL_MIN(wire_get16(data), size - 2);
    uint8_t *message = memcpy(malloc(length + !length), data + 2, length);
    if (iser_pdu_from_message(&pdu, message, length, &fault) == ISER_CONTROL)
        link->handler->received(link->owner, &pdu);
    free(message);
    return 2 + length;
}
