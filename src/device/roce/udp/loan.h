/*
 * Memory that is lent to the kernel, so that a batch leaves without being copied again.
 *
 * The kernel goes on using the pages until the receiver has read them, and does not say when that
 * is. So a place is used again only once the protocol has proof of delivery, and where proof stays
 * out, the pages are given up for fresh ones. Each peer has pages of its own, so one that
 * acknowledges what it has not read can spoil only its own packets.
 */
#pragma once

#include <sys/socket.h>

#include "device/roce/ring/stores.h"

enum {
    LOAN_LEAST = 16 * 1024, /* less is cheaper to copy */
    LOANS_AT_ONCE = 4,
};

/*
 * Room for a batch from the burst, 4 bytes into a page, and in `*stores` how to write it. Returns
 * NULL if the batch must be copied.
 */
uint8_t *roce_loan_borrow(struct roce_peer *peer, const struct roce_burst *burst, uint32_t length,
                          struct roce_stores **stores);

/*
 * sendmsg, for a message of one piece that was borrowed. `coming` holds that piece and those that
 * are to follow, LOANS_AT_ONCE at most, so that the kernel can take all their pages in one call.
 */
long roce_loan_send(int fd, const struct msghdr *message, const struct iovec *coming,
                    unsigned count);

void roce_loan_drop(struct roce_peer *peer);

/* Gives everything up. After fork, `inherited` says that the memory is not there. */
void roce_loans_close(bool inherited);
