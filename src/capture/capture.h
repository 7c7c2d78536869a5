/* The tap: recording what a run sends and receives. Everything here needs the device lock. */
#pragma once

#include <netinet/in.h>

#include "util/base.h"

/* Whether a file or a sniffer is listening. While it is, RoCE uses real packets. */
extern bool capture_active;

/* One RoCEv2 packet, and what its IP and UDP headers hold. */
struct capture_datagram {
    struct in6_addr source, destination;
    uint16_t source_port;
    uint16_t ipv4_id;
    uint8_t traffic_class, hop_limit;
    const void *data; /* from the BTH to the ICRC */
    size_t length;
};

/* Call these only while capture_active. The second leaves out what the sender has recorded. */
void capture_sent(const struct capture_datagram *datagram);
void capture_received(const struct capture_datagram *datagram);

/* Writes out what has been gathered. Call it before the packets go to the kernel or the program. */
void capture_flush(void);
