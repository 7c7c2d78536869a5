/* What an MPA Request and its Reply agree on (RFC 5044 and 6581). It keeps no state. */
#pragma once

#include <verbena/wire/iwarp.h>

#include "device/iwarp/iwarp.h"

/* The empty message with which the initiator lets the responder send. */
enum iwarp_rtr {
    IWARP_RTR_NONE,
    IWARP_RTR_WRITE,
    IWARP_RTR_READ,
    IWARP_RTR_SEND,
};

struct iwarp_terms {
    bool initiator;
    bool crc;
    bool markers; /* in what we send; we never ask for them */
    enum iwarp_rtr rtr;
    bool rtr_send; /* as a responder, we allow a Send in place of `rtr` */
    uint8_t ird, ord;
};

struct verbena_mpa iwarp_make_request(const struct iwarp_settings *settings,
                                      const struct iwarp_offer *offer);

struct verbena_mpa iwarp_make_reply(const struct iwarp_settings *settings,
                                    const struct verbena_mpa *request,
                                    const struct iwarp_offer *offer, struct iwarp_terms *terms);

/* Fills in `terms` in any case. Returns 0, or the error for a Terminate. */
uint16_t iwarp_read_reply(const struct verbena_mpa *request, const struct verbena_mpa *reply,
                          struct iwarp_terms *terms);

/* The peer's offer, for the program. The frame's private data must fit. */
struct iwarp_offer iwarp_offer_of(const struct verbena_mpa *frame);

/* The most payload that lets an FPDU fit in a TCP segment of `mss` bytes. */
uint32_t iwarp_payload_for(uint32_t mss, bool markers);
