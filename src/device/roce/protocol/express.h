/*
 * Header prediction for rings. Most small messages are RC Sends and Writes of one packet, in
 * sequence, on a healthy QP, or ACKs for them. These functions handle just those, in a fraction of
 * the time. Anything else they leave to the protocol's general path, so every error is still found
 * and reported there. They lay out these few headers themselves, to spare the work that the
 * library's tables take.
 */
#pragma once

#include "device/roce/ring/ring.h"

/* Sends the ACK that the QP owes, and the requests at its cursor if `may_request`. */
void roce_express_send(struct roce_qp *rq, struct ring_out *ring, bool may_request);

/* Returns whether it took the packet. All the headers that its opcode calls for must be at hand. */
bool roce_express_take(struct ring_in *ring, const uint8_t *headers, const uint8_t *payload,
                       uint32_t length);
