#include "device/iwarp/negotiate.h"

#include "device/iwarp/stream.h"

/* A depth of all ones leaves the matter to the programs. */
static bool is_stated(const struct verbena_mpa *frame, uint16_t depth)
{
    return frame->enhanced && depth != VERBENA_MPA_DEPTH_MAX;
}

/* A Write costs the peer least; a Send takes a message number, and a Read an answer. */
static enum iwarp_rtr best_rtr(const struct verbena_mpa *frame)
{
    if (frame->rtr_write)
        return IWARP_RTR_WRITE;
    if (frame->rtr_read)
        return IWARP_RTR_READ;
    return frame->rtr_send ? IWARP_RTR_SEND : IWARP_RTR_NONE;
}

struct verbena_mpa iwarp_make_request(const struct iwarp_settings *settings,
                                      const struct iwarp_offer *offer)
{
    bool rtr = settings->revision >= 2 && settings->rtr;

    return (struct verbena_mpa){
        .crc = settings->crc,
        .revision = settings->revision,
        .enhanced = settings->revision >= 2,
        .peer_to_peer = rtr,
        .rtr_send = rtr,
        .rtr_write = rtr,
        .rtr_read = rtr,
        .ird = offer->ird,
        .ord = offer->ord,
        .private_length = offer->private_length,
        .private_data = offer->private_data,
    };
}

struct verbena_mpa iwarp_make_reply(const struct iwarp_settings *settings,
                                    const struct verbena_mpa *request,
                                    const struct iwarp_offer *offer, struct iwarp_terms *terms)
{
    *terms = (struct iwarp_terms){
        .crc = settings->crc || request->crc,
        .markers = request->markers,
        .ird = offer->ird,
        .ord = offer->ord,
    };
    if (request->enhanced && request->peer_to_peer)
        terms->rtr = best_rtr(request) ? best_rtr(request) : IWARP_RTR_WRITE;
    terms->rtr_send = terms->rtr && request->rtr_send;
    if (terms->rtr == IWARP_RTR_READ)
        terms->ird = UTIL_MAX(terms->ird, 1);
    if (is_stated(request, request->ird))
        terms->ord = UTIL_MIN(terms->ord, request->ird);
    return (struct verbena_mpa){
        .reply = true,
        .crc = terms->crc,
        .revision = request->revision >= 2 ? 2 : 1,
        .enhanced = request->enhanced,
        .peer_to_peer = terms->rtr != IWARP_RTR_NONE,
        .rtr_send = terms->rtr_send,
        .rtr_write = terms->rtr == IWARP_RTR_WRITE,
        .rtr_read = terms->rtr == IWARP_RTR_READ,
        .ird = is_stated(request, request->ord) ? terms->ird : VERBENA_MPA_DEPTH_MAX,
        .ord = is_stated(request, request->ird) ? terms->ord : VERBENA_MPA_DEPTH_MAX,
        .private_length = offer->private_length,
        .private_data = offer->private_data,
    };
}

uint16_t iwarp_read_reply(const struct verbena_mpa *request, const struct verbena_mpa *reply,
                          struct iwarp_terms *terms)
{
    *terms = (struct iwarp_terms){
        .initiator = true,
        .crc = request->crc || reply->crc,
        .markers = reply->markers,
        .ird = (uint8_t)request->ird,
        .ord = (uint8_t)request->ord,
    };
    if (is_stated(reply, reply->ird))
        terms->ord = UTIL_MIN(terms->ord, reply->ird);
    if (is_stated(reply, reply->ord)) {
        if (reply->ord > VERBS_MAX_RD_ATOMIC)
            return VERBENA_TERM_MPA_INSUFFICIENT_IRD;
        terms->ird = UTIL_MAX(terms->ird, reply->ord);
    }
    if (reply->enhanced && reply->peer_to_peer && !(terms->rtr = best_rtr(reply)))
        return VERBENA_TERM_MPA_NO_MATCHING_RTR;
    return 0;
}

static uint8_t depth_for_program(const struct verbena_mpa *frame, uint16_t depth)
{
    return is_stated(frame, depth) ? UTIL_MIN(depth, VERBS_MAX_RD_ATOMIC) : VERBS_MAX_RD_ATOMIC;
}

struct iwarp_offer iwarp_offer_of(const struct verbena_mpa *frame)
{
    return (struct iwarp_offer){
        .ird = depth_for_program(frame, frame->ird),
        .ord = depth_for_program(frame, frame->ord),
        .private_length = (uint8_t)frame->private_length,
        .private_data = frame->private_data,
    };
}

uint32_t iwarp_payload_for(uint32_t mss, bool markers)
{
    enum {
        SMALLEST_MSS = 256,
        LENGTH_AND_CRC = 6,
        MARKER_SIZE = 4,
    };
    uint32_t room = UTIL_MAX(mss, SMALLEST_MSS) & ~3U;

    if (markers)
        room -= (room + VERBENA_MARKER_INTERVAL - 1) / VERBENA_MARKER_INTERVAL * MARKER_SIZE;
    return UTIL_MIN(room - LENGTH_AND_CRC - VERBENA_DDP_UNTAGGED_SIZE, IWARP_MAX_PAYLOAD);
}
