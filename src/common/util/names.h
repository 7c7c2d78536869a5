/* What text calls the numbers of verbs. Each gives "unknown" for one that it does not know. */
#pragma once

const char *util_qp_state_name(unsigned state);
const char *util_qp_type_name(unsigned type);
const char *util_opcode_name(unsigned opcode);
/* These two give the words of ibv_wc_status_str and ibv_event_type_str. */
const char *util_wc_status_name(unsigned status);
const char *util_event_name(unsigned event);
