/* The link operations by which the broker comes to send a QP's last ACK: see broker/acks.h. */
#pragma once

#include "device/broker/client.h"
#include "device/roce/link.h"

bool roce_final_ack_record(const struct broker_lease *lease, struct roce_qp *rq);
void roce_final_ack_erase(const struct broker_lease *lease, struct roce_qp *rq);
