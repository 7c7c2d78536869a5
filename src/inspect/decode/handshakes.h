/* What CM handshakes tell: which QPs belong together, and which side is the client. */
#pragma once

#include "inspect/decode/cache.h"
#include "inspect/decode/event.h"

struct inspect_handshakes {
    struct inspect_cache requests; /* by hosts and communication ID */
    struct inspect_cache links;    /* by hosts and the passive side's QP, or the active side's */
};

void inspect_handshakes_init(struct inspect_handshakes *handshakes);
void inspect_handshakes_finish(struct inspect_handshakes *handshakes);

/* Takes in a CM message. Returns true, with `handshake` filled in, for the first REP to a REQ. */
bool inspect_handshakes_see(struct inspect_handshakes *handshakes, struct inspect_event *event,
                            struct inspect_handshake *handshake);

/* Adds the source QP, and the upper protocol's operation (in `upper`), to a connected QP's packet.
 */
void inspect_handshakes_label(struct inspect_handshakes *handshakes, struct inspect_event *event,
                              struct inspect_upper *upper);
