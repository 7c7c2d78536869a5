#include "device/verbs/verdict.h"

#include "common/util/sys.h"
#include "device/verbs/internal.h"

/* Thousands of QPs may fail together, and share one look at the host's processes. */
#define LEAST_KEPT (50 * UTIL_MS)
enum {
    KEPT_PER_COST = 10
};

struct verbs_peers {
    struct verbs_device *device;
    struct snapshot_view own;
    struct snapshot_index index;
    struct snapshot_peers peers;
    uint64_t time;
    struct engine_timer expiry;
};

void verbs_forget_peers(struct verbs_device *device)
{
    struct verbs_peers *kept = device->peers;

    if (!kept)
        return;
    engine_timer_cancel(device->engine, &kept->expiry);
    snapshot_index_free(&kept->index);
    snapshot_view_close(&kept->own);
    free(kept);
    device->peers = NULL;
}

static void on_expiry(struct engine_timer *timer)
{
    UTIL_KEEP_ERRNO;

    verbs_forget_peers(UTIL_CONTAINER(timer, struct verbs_peers, expiry)->device);
}

/* A peer's QP is older than the connection to it, so any later look has found it. */
static struct snapshot_peers *peers_since(struct verbs_device *device, uint64_t connected)
{
    if (device->peers && device->peers->time > connected)
        return &device->peers->peers;
    verbs_forget_peers(device);
    struct verbs_peers *kept = calloc(1, sizeof(*kept));
    if (!kept || snapshot_view_map(&kept->own, verbs_snapshot()->fd)) {
        free(kept);
        return NULL;
    }
    kept->device = device;
    kept->time = engine_now(device->engine);
    snapshot_index_load(&kept->index, &kept->own, getpid(), true);
    snapshot_peers_of(&kept->peers, &kept->index, &kept->own, getpid());

    uint64_t cost = engine_now(device->engine) - kept->time;

    kept->expiry.expired = on_expiry;
    engine_timer_set(device->engine, &kept->expiry,
                     device->engine->time + UTIL_MAX(LEAST_KEPT, KEPT_PER_COST * cost));
    device->peers = kept;
    return &kept->peers;
}

static void ask_host(struct verbs_qp *qp, struct snapshot_evidence *evidence)
{
    const struct verbena_route *path = &qp->path;
    const struct host_address *source =
        verbs_gid(qp->device, (unsigned)verbs_gid_index(qp->device, &path->source));

    if (source)
        evidence->route_mtu = host_path_mtu_to(source, &path->destination);
    evidence->v1_off_link = qp->shown->path.roce_v1 && !qp->shown->path.peer_is_local &&
                            !host_is_on_link(&path->destination);
    if (evidence->v1_off_link)
        evidence->routable_sgid = verbs_sgid_index(qp->device, &path->source, VERBS_GID_ROUTABLE);
}

struct snapshot_verdict verbs_judge_silence(struct verbs_qp *qp, struct snapshot_evidence evidence)
{
    UTIL_KEEP_ERRNO;
    UTIL_HOLD_CANCELLATION;
    struct snapshot_qp *shown = qp->shown;
    struct snapshot_peer peer = {.local = shown->path.peer_is_local};
    struct snapshot_verdict verdict = {0};

    if (!qp->engine->simulated) {
        struct snapshot_peers *peers = peers_since(qp->device, shown->ready_time);

        if (peers)
            snapshot_find_peer(peers, shown, qp->device->shown_port, &peer);
        ask_host(qp, &evidence);
    }
    /* The last look may be older than the end of the peer's process. */
    if (evidence.peer_gone && util_address_equal(&peer.qp.path.local, &qp->path.destination))
        peer = (struct snapshot_peer){.local = peer.local};
    snapshot_judge_silence(
        &(struct snapshot_silence){.writer = SNAPSHOT_BY_DEVICE,
                                   .qp = shown,
                                   .port = qp->device->shown_port,
                                   .peer = &peer,
                                   .request = shown->requests[qp->sq->done & qp->sq->mask],
                                   .failure_time = engine_now(qp->engine),
                                   .evidence = evidence},
        &verdict);
    snapshot_add_verdict(verbs_snapshot(), shown, verdict.cause, verdict.text);
    return verdict;
}
