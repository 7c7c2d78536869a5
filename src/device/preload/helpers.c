/* The functions of libibverbs that need no device. A program that uses dlopen finds only ours. */
#include <fcntl.h>
#include <infiniband/sa.h>
#include <limits.h>
#include <rdma/ib_user_sa.h>
#include <rdma/ib_user_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/names.h"
#include "common/util/sys.h"
#include "device/preload/preload.h"
#include "device/preload/tree.h"
#include "device/verbs/verbs.h"

/* rdma-core exports these, and installs no header for them. */
const char *ibv_get_sysfs_path(void);
int ibv_read_sysfs_file(const char *directory, const char *file, char *buffer, size_t size);
void ibv_copy_ah_attr_from_kern(struct ibv_ah_attr *to, struct ib_uverbs_ah_attr *from);
void ibv_copy_qp_attr_from_kern(struct ibv_qp_attr *to, struct ib_uverbs_qp_attr *from);
void ibv_copy_path_rec_from_kern(struct ibv_sa_path_rec *to, struct ib_user_path_rec *from);
void ibv_copy_path_rec_to_kern(struct ib_user_path_rec *to, struct ibv_sa_path_rec *from);

PRELOAD_EXPORT const char *ibv_wc_status_str(enum ibv_wc_status status)
{
    return util_wc_status_name(status);
}

PRELOAD_EXPORT const char *ibv_event_type_str(enum ibv_event_type event)
{
    return util_event_name(event);
}

PRELOAD_EXPORT const char *ibv_node_type_str(enum ibv_node_type type)
{
    static const char *const names[] = {
        "unknown",           "InfiniBand channel adapter",
        "InfiniBand switch", "InfiniBand router",
        "iWARP NIC",         "usNIC",
        "usNIC UDP",         "unspecified",
    };

    return names[(unsigned)type < UTIL_COUNT(names) ? type : 0];
}

PRELOAD_EXPORT const char *ibv_port_state_str(enum ibv_port_state state)
{
    static const char *const names[] = {
        "no state change (NOP)", "down", "init", "armed", "active", "active defer",
    };

    return (unsigned)state < UTIL_COUNT(names) ? names[state] : "unknown";
}

/* By enum ibv_rate: the multiple of 2.5 Gb/s, where libibverbs gives one, and Mb/s. */
static const struct {
    int multiple, mbps;
} rates[] = {
    {-1, -1},     {-1, -1},      {1, 2500},     {4, 10000},    {12, 30000},
    {2, 5000},    {8, 20000},    {16, 40000},   {24, 60000},   {32, 80000},
    {48, 120000}, {-1, 14062},   {-1, 56250},   {-1, 112500},  {-1, 168750},
    {-1, 25781},  {-1, 103125},  {-1, 206250},  {-1, 309375},  {11, 28125},
    {20, 53125},  {160, 425000}, {240, 637500}, {320, 850000}, {480, 1275000},
};

PRELOAD_EXPORT int ibv_rate_to_mult(enum ibv_rate rate)
{
    return (unsigned)rate < UTIL_COUNT(rates) ? rates[rate].multiple : -1;
}

PRELOAD_EXPORT int ibv_rate_to_mbps(enum ibv_rate rate)
{
    return (unsigned)rate < UTIL_COUNT(rates) ? rates[rate].mbps : -1;
}

PRELOAD_EXPORT enum ibv_rate mult_to_ibv_rate(int multiple)
{
    for (unsigned rate = 0; rate < UTIL_COUNT(rates); rate++)
        if (rates[rate].multiple == multiple)
            return rate;
    return IBV_RATE_MAX;
}

PRELOAD_EXPORT enum ibv_rate mbps_to_ibv_rate(int mbps)
{
    for (unsigned rate = 0; rate < UTIL_COUNT(rates); rate++)
        if (rates[rate].mbps == mbps)
            return rate;
    return IBV_RATE_MAX;
}

PRELOAD_EXPORT const char *ibv_get_sysfs_path(void)
{
    return "/sys";
}

static long read_file(const char *path, char *buffer, size_t size)
{
    struct preload_tree_place place;

    if (preload_tree_claims(&place, AT_FDCWD, path))
        return preload_tree_read(place.path, buffer, size);
    int fd = open(place.path, O_RDONLY | O_CLOEXEC);
    long length = fd < 0 ? -errno : util_read(fd, buffer, size);
    util_close(&fd);
    return length;
}

/* Returns the length of the text without its newline, or -1. */
PRELOAD_EXPORT int ibv_read_sysfs_file(const char *directory, const char *file, char *buffer,
                                       size_t size)
{
    char *path;

    if (asprintf(&path, "%s/%s", directory, file) < 0)
        return -1;
    long length = read_file(path, buffer, size);
    free(path);
    if (length > 0 && buffer[length - 1] == '\n')
        length--;
    if (length >= 0 && (size_t)length == size)
        length = -EOVERFLOW;
    if (length >= 0)
        buffer[length] = '\0';
    return (int)preload_minus_one(length);
}

/* The kernel's structures and the library's give their members the same names. */
#define COPY(member) (to->member = from->member)
#define COPY_GID(member) memcpy(&to->member, &from->member, sizeof(union ibv_gid))

PRELOAD_EXPORT void ibv_copy_ah_attr_from_kern(struct ibv_ah_attr *to,
                                               struct ib_uverbs_ah_attr *from)
{
    COPY_GID(grh.dgid);
    COPY(grh.flow_label), COPY(grh.sgid_index), COPY(grh.hop_limit), COPY(grh.traffic_class);
    COPY(is_global), COPY(port_num), COPY(dlid), COPY(sl), COPY(src_path_bits), COPY(static_rate);
}

/* The caller has set qp_state, and keeps it. */
PRELOAD_EXPORT void ibv_copy_qp_attr_from_kern(struct ibv_qp_attr *to,
                                               struct ib_uverbs_qp_attr *from)
{
    to->cap = (struct ibv_qp_cap){from->max_send_wr, from->max_recv_wr, from->max_send_sge,
                                  from->max_recv_sge, from->max_inline_data};
    ibv_copy_ah_attr_from_kern(&to->ah_attr, &from->ah_attr);
    ibv_copy_ah_attr_from_kern(&to->alt_ah_attr, &from->alt_ah_attr);
    COPY(cur_qp_state), COPY(qp_access_flags), COPY(en_sqd_async_notify), COPY(sq_draining);
    COPY(port_num), COPY(pkey_index), COPY(qkey), COPY(path_mtu);
    COPY(dest_qp_num), COPY(rq_psn), COPY(sq_psn), COPY(max_rd_atomic), COPY(max_dest_rd_atomic);
    COPY(timeout), COPY(retry_cnt), COPY(rnr_retry), COPY(min_rnr_timer);
    COPY(path_mig_state), COPY(alt_port_num), COPY(alt_pkey_index), COPY(alt_timeout);
}

#define COPY_PATH_RECORD()                                                                        \
    (COPY_GID(sgid), COPY_GID(dgid), COPY(slid), COPY(dlid), COPY(pkey), COPY(sl),                \
     COPY(flow_label), COPY(hop_limit), COPY(traffic_class), COPY(raw_traffic), COPY(reversible), \
     COPY(numb_path), COPY(preference), COPY(mtu), COPY(mtu_selector), COPY(rate),                \
     COPY(rate_selector), COPY(packet_life_time), COPY(packet_life_time_selector))

PRELOAD_EXPORT void ibv_copy_path_rec_from_kern(struct ibv_sa_path_rec *to,
                                                struct ib_user_path_rec *from)
{
    COPY_PATH_RECORD();
}

PRELOAD_EXPORT void ibv_copy_path_rec_to_kern(struct ib_user_path_rec *to,
                                              struct ibv_sa_path_rec *from)
{
    COPY_PATH_RECORD();
}
