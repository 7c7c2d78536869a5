#include "device/fault/message.h"

#include <stdio.h>

bool fault_read_request(const struct fault_request *request, size_t size, bool over_tcp,
                        struct fault_spec *spec, struct fault_problem *problem)
{
    if (size != sizeof(*request) || request->version != FAULT_MESSAGE_VERSION ||
        !memchr(request->device, '\0', sizeof(request->device)) ||
        !memchr(request->spec, '\0', sizeof(request->spec))) {
        snprintf(problem->text, sizeof(problem->text),
                 "it cannot read the request; use the verbena that started it, " VERBENA_VERSION);
        return false;
    }
    struct fault_use use = {.over_tcp = over_tcp,
                            .injected = true,
                            .one_device = request->device[0] != '\0',
                            .qp = request->qp};

    return fault_parse_for(request->spec, &use, spec, problem);
}
