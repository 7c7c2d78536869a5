/*
 * The adapters. Each value names its source, and one without a source is left out. Paths that start
 * with hw/ or sw/ are in Linux's drivers/infiniband, and those with providers/ in rdma-core.
 *
 * ECE: of the providers, only providers/mlx5/mlx5.c has the operation query_ece.
 * Flush and Atomic Write: a device that has them sets bits 38 to 40 of device_cap_flags_ex.
 */
#include "common/profile/profile.h"

/* clang-format off */
const struct profile profiles[PROFILE_COUNT] = {
    /*
     * devinfo: ibv_devinfo -vv of part 4123, firmware 20.37.1700, in
     *          https://github.com/openucx/ucx/issues/9908
     * GIDs:    the table of mlx5 in RoCE mode in https://github.com/ofiwg/libfabric/issues/12673
     */
    {
        .name = "connectx-6",
        .adapter = "an NVIDIA ConnectX-6",
        .limits = {
            [PROFILE_MAX_QP]              = 131072,     /* devinfo */
            [PROFILE_MAX_QP_WR]           = 32768,      /* devinfo */
            [PROFILE_MAX_SGE]             = 30,         /* devinfo */
            [PROFILE_MAX_RD_ATOM]         = 16,         /* devinfo */
            [PROFILE_MAX_CQ]              = 16777216,   /* devinfo */
            [PROFILE_MAX_CQE]             = 4194303,    /* devinfo */
            [PROFILE_MAX_MR]              = 16777216,   /* devinfo */
            [PROFILE_MAX_MW]              = 16777216,   /* devinfo */
            [PROFILE_MAX_PD]              = 8388608,    /* devinfo */
            [PROFILE_MAX_AH]              = 2147483647, /* devinfo */
            [PROFILE_MAX_SRQ]             = 8388608,    /* devinfo */
            [PROFILE_MAX_SRQ_WR]          = 32767,      /* devinfo */
            [PROFILE_MAX_SRQ_SGE]         = 31,         /* devinfo */
            [PROFILE_MAX_MCAST_GRP]       = 2097152,    /* devinfo */
            [PROFILE_MAX_MCAST_QP_ATTACH] = 240,        /* devinfo */
            [PROFILE_MAX_MSG_SZ]          = 0x40000000, /* devinfo */
            [PROFILE_MAX_CQ_COUNT]        = 65535,      /* devinfo */
            [PROFILE_MAX_CQ_PERIOD]       = 4095,       /* devinfo */
            [PROFILE_NUM_COMP_VECTORS]    = 63,         /* devinfo */
        },
        .lacks = PROFILE_IWARP        /* devinfo: the transport is InfiniBand */
               | PROFILE_SRQ_RESIZE   /* devinfo: device_cap_flags */
               | PROFILE_ATOMIC_WRITE /* devinfo: device_cap_flags_ex is 0x1021361C36 */
               | PROFILE_FLUSH,       /* likewise */
        .cqe_size = 64,               /* providers/mlx5/verbs.c, get_cqe_size */
    },
    /*
     * The BCM575xx, which the driver calls Gen P5. Its firmware sets the depths of queues, so those
     * are left out.
     * query: bnxt_re_query_device and bnxt_re_query_port in hw/bnxt_re/ib_verbs.c
     * GIDs:  bnxt_re_get_port_immutable there, which offers RoCE v1 and v2
     */
    {
        .name = "bnxt",
        .adapter = "a Broadcom NetXtreme-E",
        .limits = {
            [PROFILE_MAX_QP]           = 65536,      /* hw/bnxt_re/bnxt_re.h, BNXT_RE_MAX_QPC_COUNT */
            [PROFILE_MAX_CQ]           = 65536,      /* there, BNXT_RE_MAX_CQ_COUNT */
            [PROFILE_MAX_SRQ]          = 65536,      /* there, BNXT_RE_MAX_SRQC_COUNT */
            [PROFILE_MAX_MR]           = 262144,     /* there, BNXT_RE_MAX_MRW_COUNT_256K */
            [PROFILE_MAX_MW]           = 262144,     /* likewise */
            [PROFILE_MAX_MR_SIZE]      = 1ULL << 39, /* there, BNXT_RE_MAX_MR_SIZE */
            [PROFILE_MAX_SGE]          = 6,          /* hw/bnxt_re/qplib_sp.c, max_qp_sges */
            [PROFILE_MAX_PD]           = 65536,      /* there, max_pd */
            [PROFILE_MAX_RD_ATOM]      = 126,        /* qplib_sp.h, BNXT_QPLIB_MAX_OUT_RD_ATOM */
            [PROFILE_GID_TBL_LEN]      = 256,        /* there, BNXT_QPLIB_NUM_GIDS_SUPPORTED */
            [PROFILE_MAX_INLINE_DATA]  = 96,         /* providers/bnxt_re, BNXT_RE_MAX_INLINE_SIZE */
            [PROFILE_MAX_MSG_SZ]       = 0x80000000, /* query */
            [PROFILE_NUM_COMP_VECTORS] = 8,          /* hw/bnxt_re/main.c: BNXT_MAX_ROCE_MSIX less 1 */
        },
        .lacks = PROFILE_IWARP         /* bnxt_re_get_port_immutable */
               | PROFILE_UC            /* hw/bnxt_re/ib_verbs.c, __from_ib_qp_type */
               | PROFILE_XRC           /* likewise */
               | PROFILE_MULTICAST     /* query: max_mcast_grp is 0 */
               | PROFILE_SRQ_RESIZE    /* query sets no capability for this or the next five */
               | PROFILE_ATOMIC_WRITE
               | PROFILE_FLUSH
               | PROFILE_ON_DEMAND
               | PROFILE_TIMESTAMPS
               | PROFILE_CQ_MODERATION
               | PROFILE_ECE,          /* see above */
    },
    /*
     * devinfo: ibv_devinfo -v of part 5522, firmware 1.74, in
     *          https://github.com/deepseek-ai/3FS/issues/192
     * GIDs:    the table of irdma with roce_ena=1 in https://github.com/ofiwg/libfabric/issues/12673
     */
    {
        .name = "e810",
        .adapter = "an Intel E810",
        .limits = {
            [PROFILE_MAX_QP]              = 4092,           /* devinfo */
            [PROFILE_MAX_QP_WR]           = 8127,           /* devinfo */
            [PROFILE_MAX_SGE]             = 6,              /* devinfo */
            [PROFILE_MAX_RD_ATOM]         = 8,              /* devinfo */
            [PROFILE_MAX_CQ]              = 8189,           /* devinfo */
            [PROFILE_MAX_CQE]             = 1048574,        /* devinfo */
            [PROFILE_MAX_MR]              = 4194301,        /* devinfo */
            [PROFILE_MAX_MR_SIZE]         = 0x200000000000, /* devinfo */
            [PROFILE_MAX_PD]              = 262141,         /* devinfo */
            [PROFILE_MAX_AH]              = 131072,         /* devinfo */
            [PROFILE_MAX_MCAST_GRP]       = 4096,           /* devinfo */
            [PROFILE_MAX_MCAST_QP_ATTACH] = 8,              /* devinfo */
            [PROFILE_MAX_INLINE_DATA]     = 101,  /* hw/irdma/user.h, IRDMA_MAX_INLINE_DATA_SIZE */
            [PROFILE_MAX_MSG_SZ]          = 2147483647, /* there, IRDMA_MAX_OUTBOUND_MSG_SIZE */
            [PROFILE_GID_TBL_LEN]         = 32,         /* hw/irdma/verbs.c, irdma_query_port */
        },
        .lacks = PROFILE_ROCE_V1      /* hw/irdma/verbs.c, irdma_roce_port_immutable */
               | PROFILE_UC           /* there, irdma_validate_qp_attrs */
               | PROFILE_XRC          /* likewise */
               | PROFILE_RAW_PACKET   /* likewise */
               | PROFILE_SRQ          /* devinfo: max_srq is 0 */
               | PROFILE_SRQ_RESIZE   /* likewise */
               | PROFILE_ATOMICS      /* devinfo: ATOMIC_NONE */
               | PROFILE_WINDOWS      /* devinfo: max_mw is 0 */
               | PROFILE_ON_DEMAND    /* devinfo */
               | PROFILE_TIMESTAMPS   /* devinfo */
               | PROFILE_ATOMIC_WRITE /* devinfo: device_cap_flags_ex is 0x1221000 */
               | PROFILE_FLUSH        /* likewise */
               | PROFILE_ECE,         /* see above */
    },
    /* devinfo: ibv_devinfo -v in the lab (tests/lab), on Linux 6.12 */
    {
        .name = "rxe",
        .adapter = "Linux's Soft-RoCE",
        .limits = {
            [PROFILE_MAX_QP]              = 1048560,    /* devinfo */
            [PROFILE_MAX_QP_WR]           = 1048576,    /* devinfo */
            [PROFILE_MAX_SGE]             = 32,         /* devinfo */
            [PROFILE_MAX_RD_ATOM]         = 128,        /* devinfo */
            [PROFILE_MAX_CQ]              = 1048576,    /* devinfo */
            [PROFILE_MAX_CQE]             = 32767,      /* devinfo */
            [PROFILE_MAX_MR]              = 524287,     /* devinfo */
            [PROFILE_MAX_MW]              = 524287,     /* devinfo */
            [PROFILE_MAX_PD]              = 1048576,    /* devinfo */
            [PROFILE_MAX_AH]              = 32767,      /* devinfo */
            [PROFILE_MAX_SRQ]             = 917503,     /* devinfo */
            [PROFILE_MAX_SRQ_WR]          = 1048576,    /* devinfo */
            [PROFILE_MAX_SRQ_SGE]         = 27,         /* devinfo */
            [PROFILE_MAX_MCAST_GRP]       = 8192,       /* devinfo */
            [PROFILE_MAX_MCAST_QP_ATTACH] = 56,         /* devinfo */
            [PROFILE_MAX_MSG_SZ]          = 0x80000000, /* devinfo */
            [PROFILE_GID_TBL_LEN]         = 1024,       /* devinfo */
            [PROFILE_MAX_INLINE_DATA]     = 512,        /* sw/rxe/rxe_param.h, RXE_MAX_INLINE_DATA */
        },
        .lacks = PROFILE_IWARP         /* devinfo: the transport is InfiniBand */
               | PROFILE_ROCE_V1       /* devinfo: every GID is RoCE v2 */
               | PROFILE_XRC           /* devinfo: device_cap_flags */
               | PROFILE_RAW_PACKET    /* devinfo: no raw packet capabilities */
               | PROFILE_ON_DEMAND     /* devinfo */
               | PROFILE_TIMESTAMPS    /* devinfo */
               | PROFILE_CQ_MODERATION /* devinfo */
               | PROFILE_ECE,          /* see above */
        .vector_per_cpu = true,        /* devinfo: 2 vectors on the lab's 2 CPUs */
    },
};
/* clang-format on */
