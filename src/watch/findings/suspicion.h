/*
 * The note for an error that only more time could disprove, such as a wait that another thread may
 * yet end. The command reports it if the process ends before the note is withdrawn.
 */
#pragma once

#include "watch/findings/layout.h"

struct findings_suspicion {
    uint64_t number; /* from 1 in each process */
    char text[400];  /* left out or empty: the suspicion of that number is withdrawn */
};

/* The notes of these rules are suspicions. */
static inline bool rule_is_about_hanging(enum rule_id rule)
{
    return rule == RULE_MISSED_WAKEUP || rule == RULE_UNACKED_EVENT;
}
