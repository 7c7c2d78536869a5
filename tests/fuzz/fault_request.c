/* uses: fault */
/*
 * A request of inject, and the same text as --fault, put in force. The first byte chooses the
 * transport and the limits; with its top bit set, the rest is the whole message.
 */
#include <stdlib.h>

#include "common/util/clock.h"
#include "device/fault/fault.h"
#include "device/fault/message.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void put_in_force(const struct fault_spec *spec, uint64_t now)
{
    struct fault_state *faults = calloc(1, sizeof(*faults));

    for (int round = 0; faults && round < 4 && fault_has_room(faults, spec, "a"); round++) {
        fault_add(faults, spec, "a", now);
        fault_note_qp(faults, 7);
        for (enum fault_packets kind = 0; kind <= FAULT_CM; kind++)
            fault_judge_packet(faults, (struct fault_packet){.kind = kind, .qp = 7});
        fault_count_call(faults, FAULT_ibv_post_send, 7);
        fault_start_clock(faults, 1);
        while (round % 2 && fault_next_time(faults) != UTIL_NEVER)
            fault_take_event(faults);
        if (faults->count > FAULT_MAX_RULES)
            abort();
    }
    free(faults);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct fault_request request = {.version = FAULT_MESSAGE_VERSION};
    struct fault_problem problem = {""};
    struct fault_spec spec;

    if (!size--)
        return 0;
    uint8_t choice = *data++;
    bool whole = choice & 0x80;

    request.qp = choice & 2 ? 7 : 0;
    request.device[0] = choice & 4 ? 'a' : '\0';
    if (whole)
        memcpy(&request, data, UTIL_MIN(size, sizeof(request)));
    else
        memcpy(request.spec, data, UTIL_MIN(size, sizeof(request.spec)));
    if (fault_read_request(&request, whole ? size : sizeof(request), choice & 1, &spec, &problem))
        put_in_force(&spec, 1);
    else if (!problem.text[0])
        abort();
    request.spec[sizeof(request.spec) - 1] = '\0';
    if (fault_parse_for(request.spec, &(struct fault_use){.over_tcp = choice & 1}, &spec, &problem))
        put_in_force(&spec, UTIL_NEVER);
    return 0;
}
