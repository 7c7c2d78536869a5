/* Protection, parent, thread and XRC domains. */
#include <fcntl.h>
#include <sys/stat.h>

#include "common/util/sys.h"
#include "device/verbs/internal.h"
#include "device/verbs/mixing.h"

static int alloc_pd(struct ibv_context *context, struct verbs_pd *base, struct verbs_td *td,
                    struct ibv_pd **out)
{
    struct verbs_pd *pd = verbs_check_quota(context, VERBS_PD) ? NULL : calloc(1, sizeof(*pd));

    if (!pd)
        return -ENOMEM;
    pd->ibv.context = context;
    pd->ibv.handle = verbs_adopt(context, &pd->object, VERBS_PD);
    pd->base = base ? base : pd;
    pd->td = td;
    if (base)
        base->object.users++;
    if (td)
        td->object.users++;
    *out = &pd->ibv;
    return 0;
}

int verbs_alloc_pd(struct ibv_context *context, struct ibv_pd **pd)
{
    return VERBS_LOCKED(context, alloc_pd(context, NULL, NULL, pd));
}

/* The allocators are for buffers that an adapter reads, so they are never called. */
int verbs_alloc_parent_domain(struct ibv_context *context,
                              const struct ibv_parent_domain_init_attr *attr, struct ibv_pd **pd)
{
    if (!attr->pd)
        return util_refuse(EINVAL, "ibv_alloc_parent_domain: pd is NULL");
    if (attr->comp_mask &
        ~(IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT))
        return util_refuse(EINVAL, "ibv_alloc_parent_domain: unknown comp_mask 0x%x",
                           attr->comp_mask);
    if (verbs_check_device("ibv_alloc_parent_domain", context, "PD", attr->pd->context) ||
        verbs_check_device("ibv_alloc_parent_domain", context, "thread domain",
                           attr->td ? attr->td->context : NULL))
        return -EINVAL;
    return VERBS_LOCKED(context,
                        alloc_pd(context, verbs_pd(attr->pd)->base, verbs_td(attr->td), pd));
}

int verbs_dealloc_pd(struct ibv_pd *handle)
{
    ENGINE_HOLD(verbs_engine(handle->context));
    struct verbs_pd *pd = verbs_pd(handle);
    int error = verbs_check_unused(&pd->object, "ibv_dealloc_pd", "QPs, SRQs, MRs, MWs or AHs");

    if (error)
        return error;
    if (pd->base != pd)
        pd->base->object.users--;
    if (pd->td)
        pd->td->object.users--;
    verbs_disown(&pd->object);
    free(pd);
    return 0;
}

int verbs_alloc_td(struct ibv_context *context, const struct ibv_td_init_attr *attr,
                   struct ibv_td **out)
{
    if (attr->comp_mask)
        return util_refuse(EINVAL, "ibv_alloc_td: unknown comp_mask 0x%x", attr->comp_mask);
    ENGINE_HOLD(verbs_engine(context));
    struct verbs_td *td = verbs_check_quota(context, VERBS_TD) ? NULL : calloc(1, sizeof(*td));

    if (!td)
        return -ENOMEM;
    td->ibv.context = context;
    verbs_adopt(context, &td->object, VERBS_TD);
    *out = &td->ibv;
    return 0;
}

/* Frees an object that holds nothing else, unless others depend on it. */
static int release(struct verbs_object *object, void *memory, const char *verb, const char *users)
{
    int error = verbs_check_unused(object, verb, users);

    if (!error) {
        verbs_disown(object);
        free(memory);
    }
    return error;
}

int verbs_dealloc_td(struct ibv_td *td)
{
    return VERBS_LOCKED(td->context,
                        release(&verbs_td(td)->object, td, "ibv_dealloc_td", "parent domains"));
}

bool verbs_same_xrcd(const struct verbs_xrcd *a, const struct verbs_xrcd *b)
{
    return a && b && a->device == b->device && a->inode == b->inode;
}

/*
 * A file's domain exists while any process has it open. Each handle shows that with a lock on a
 * byte far beyond the file's end, through a description of its own, which the kernel drops at exit.
 */
static int hold_file(const struct ibv_xrcd_init_attr *attr, struct verbs_xrcd *xrcd)
{
    const struct flock mark = {.l_type = F_RDLCK, .l_start = INT64_MAX - 1, .l_len = 1};
    struct flock other = mark;
    struct stat file;

    if (fstat(attr->fd, &file))
        return util_refuse(EBADF, "ibv_open_xrcd: descriptor %d is not open", attr->fd);
    xrcd->device = file.st_dev;
    xrcd->inode = file.st_ino;
    xrcd->fd =
        open(verbs_text("/proc/self/fd/%d", attr->fd).text, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    other.l_type = F_WRLCK;
    if (xrcd->fd < 0 || fcntl(xrcd->fd, F_OFD_GETLK, &other) || fcntl(xrcd->fd, F_OFD_SETLK, &mark))
        return util_refuse(errno, "ibv_open_xrcd: cannot read and lock the file: %s",
                           strerror(errno));
    if (other.l_type != F_UNLCK && (attr->oflags & O_EXCL))
        return util_refuse(EINVAL, "ibv_open_xrcd: O_EXCL, and the file already has a domain");
    if (other.l_type == F_UNLCK && !(attr->oflags & O_CREAT))
        return util_refuse(EAGAIN,
                           "ibv_open_xrcd: the file has no domain yet, and oflags lack O_CREAT");
    return 0;
}

static int identify_xrcd(const struct ibv_xrcd_init_attr *attr, struct verbs_xrcd *xrcd)
{
    xrcd->fd = -1;
    if (attr->fd != -1)
        return hold_file(attr, xrcd);
    xrcd->device = UINT64_MAX;
    xrcd->inode = (uintptr_t)xrcd; /* unique while this handle is open */
    if (!(attr->oflags & O_CREAT))
        return util_refuse(EINVAL, "ibv_open_xrcd: with no file, oflags must hold O_CREAT");
    return 0;
}

static int adopt_xrcd(struct ibv_context *context, struct verbs_xrcd *xrcd)
{
    int error = verbs_check_quota(context, VERBS_XRCD);

    xrcd->ibv.context = context;
    if (!error)
        verbs_adopt(context, &xrcd->object, VERBS_XRCD);
    return error;
}

/* The file may be on a slow server, so it is opened and marked without the engine's lock. */
static int open_xrcd(struct ibv_context *context, const struct ibv_xrcd_init_attr *attr,
                     struct ibv_xrcd **out)
{
    UTIL_KEEP_ERRNO;
    UTIL_HOLD_CANCELLATION;
    struct verbs_xrcd *xrcd = calloc(1, sizeof(*xrcd));

    int error = xrcd ? identify_xrcd(attr, xrcd) : -ENOMEM;
    error = error ?: VERBS_LOCKED(context, adopt_xrcd(context, xrcd));
    if (!error) {
        *out = &xrcd->ibv;
    } else if (xrcd) {
        util_close(&xrcd->fd);
        free(xrcd);
    }
    return error;
}

int verbs_open_xrcd(struct ibv_context *context, const struct ibv_xrcd_init_attr *attr,
                    struct ibv_xrcd **xrcd)
{
    if (verbs_check_feature(verbs_device(context), "ibv_open_xrcd", PROFILE_XRC))
        return -EOPNOTSUPP;
    if (!(verbs_device(context)->transport->qp_types & VERBS_BIT(IBV_QPT_XRC_RECV)))
        return util_refuse(EOPNOTSUPP, "ibv_open_xrcd: iWARP has no XRC; use --transport roce");
    if (attr->comp_mask != (IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS))
        return util_refuse(EINVAL,
                           "ibv_open_xrcd: comp_mask is 0x%x, and must be IBV_XRCD_INIT_ATTR_FD | "
                           "IBV_XRCD_INIT_ATTR_OFLAGS",
                           attr->comp_mask);
    return open_xrcd(context, attr, xrcd);
}

int verbs_close_xrcd(struct ibv_xrcd *xrcd)
{
    int fd = verbs_xrcd(xrcd)->fd;
    int error = VERBS_LOCKED(
        xrcd->context, release(&verbs_xrcd(xrcd)->object, xrcd, "ibv_close_xrcd", "QPs or SRQs"));

    if (!error)
        util_close(&fd);
    return error;
}
