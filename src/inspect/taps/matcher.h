/* Holds each packet until the other taps have had time to show it, and then decodes it once. */
#pragma once

#include "inspect/taps/packets.h"

struct inspect_matcher;

struct inspect_matcher *inspect_matcher_new(struct inspect_taps *taps,
                                            const struct inspect_merge_handlers *handlers);

/* Frames must come in order of `time`, which is aligned. `number` counts through all files. */
void inspect_matcher_see(struct inspect_matcher *matcher, struct inspect_tap_frame *frame,
                         uint8_t tap, uint32_t number, uint64_t time);

/* Hands on what is still held, and frees the matcher. */
void inspect_matcher_finish(struct inspect_matcher *matcher);
