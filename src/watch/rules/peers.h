/* What the rules that need the peer share: each QP's end of its connection. */
#pragma once

#include "common/notice/notice.h"
#include "watch/findings/connection.h"
#include "watch/layer/objects.h"
#include "watch/rules/rule.h"

/* None of these takes a lock of the layer, so the device's notices may use them. */

/* The QP of this process that is connected to `qp`; or NULL. */
struct watch_qp *rules_local_peer(const struct watch_qp *qp);

/* The call that connected the QP. */
const struct rules_stack *rules_connected_at(const struct watch_qp *qp);

/* The latest post with that rkey of a QP that has a local peer, or NULL. `qp` may be NULL. */
const struct rules_stack *rules_rkey_posted_at(const struct watch_qp *qp, uint32_t rkey);

/*
 * Hands the command a note about the QP's end, of which `size` bytes of the union count. Returns
 * false if the command does not know that end, as on iWARP, or has no room.
 */
bool rules_note_end(const struct watch_qp *qp, enum rule_id rule, const struct rules_stack *stack,
                    struct findings_end *note, size_t size);

/* Reports a mistake that the device has met, unless the command finds it by comparing the ends. */
void rules_report_evidence(const struct watch_qp *qp, enum rule_id rule,
                           const struct rules_stack *posted, const char *text);

/* Each rule's part in the device's notices. They run with the device's lock. */
void rules_read_depth_noticed(struct watch_qp *qp, const struct notice *notice);
void rules_path_mismatch_noticed(struct watch_qp *qp, const struct notice *notice);
void rules_no_receive_noticed(struct watch_qp *qp, const struct notice *notice);

/* The post of the QP's latest Read or atomic. */
const struct rules_stack *rules_read_posted_at(const struct watch_qp *qp);
