/*
 * Asynchronous events and completion channels. Each is a list, and an eventfd that counts its
 * members. A reader takes a count with read(), which gives it the kernel's own rules for blocking,
 * signals and cancellation, and then takes a member under the lock. sleep.c has a quicker way to
 * the count of a completion event.
 */
#include <fcntl.h>
#include <sys/eventfd.h>

#include "common/util/sys.h"
#include "device/verbs/internal.h"

struct async_event {
    struct util_list node, object_node;
    struct verbs_object *object;
    struct ibv_async_event event;
};

int verbs_queue_open(struct verbs_queue *queue)
{
    util_list_init(&queue->events);
    pthread_mutex_init(&queue->lock, NULL);
    queue->fd = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);
    if (queue->fd < 0) {
        int error = errno;
        return util_refuse(error, "cannot open a descriptor for events: %s", strerror(error));
    }
    return 0;
}

/* After fork: the same descriptor number, no longer shared with the parent. */
static void renew_descriptor(struct verbs_queue *queue)
{
    int nonblocking = fcntl(queue->fd, F_GETFL) & O_NONBLOCK ? EFD_NONBLOCK : 0;

    /* Closing it first leaves room for the new one in a process that is at its limit. */
    util_close(&(int){queue->fd});
    int fresh = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC | nonblocking);

    if (fresh != queue->fd) {
        util_syscall(SYS_dup3, fresh, queue->fd, O_CLOEXEC, 0, 0);
        util_close(&fresh);
    }
}

static void free_event(struct async_event *member)
{
    util_list_remove(&member->node);
    util_list_remove(&member->object_node);
    free(member);
}

static void count_async_events(struct verbs_queue *queue, int change)
{
    queue->shown->unread += (uint32_t)change;
    if (!util_list_empty(&queue->events))
        queue->shown->oldest =
            (uint16_t)util_list_first(&queue->events, struct async_event, node)->event.event_type;
}

static struct snapshot_events *shown_events_of(struct verbs_object *object)
{
    if (object->kind == VERBS_CQ)
        return &UTIL_CONTAINER(object, struct verbs_cq, object)->shown->async_events;
    if (object->kind == VERBS_SRQ)
        return &UTIL_CONTAINER(object, struct verbs_srq, object)->shown->async_events;
    return &UTIL_CONTAINER(object, struct verbs_qp, object)->shown->async_events;
}

static void drop_async_events(struct verbs_ucontext *ucontext)
{
    util_list_for_each (member, &ucontext->async.events, struct async_event, node)
        free_event(member);
}

void verbs_async_renew(struct verbs_ucontext *ucontext)
{
    drop_async_events(ucontext);
    renew_descriptor(&ucontext->async);
}

void verbs_channel_renew(struct verbs_channel *channel)
{
    util_list_for_each (cq, &channel->queue.events, struct verbs_cq, channel_node) {
        util_list_remove(&cq->channel_node);
        cq->events_queued = 0;
    }
    channel->events = 0;
    renew_descriptor(&channel->queue);
}

static void give_count(const struct verbs_queue *queue)
{
    const uint64_t one = 1;

    util_write(queue->fd, &one, sizeof(one));
}

void verbs_queue_hang_up(struct verbs_queue *queue)
{
    const uint64_t endless = UINT64_C(1) << 62;

    queue->hung_up = true;
    util_write(queue->fd, &endless, sizeof(endless));
}

/* If a reader has taken the count already, it finds the list empty and reads again. */
static void take_back_count(const struct verbs_queue *queue)
{
    uint64_t count;
    struct iovec part = {&count, sizeof(count)};

    (void)!preadv2(queue->fd, &part, 1, -1, RWF_NOWAIT);
}

int verbs_queue_take_count(struct verbs_queue *queue)
{
    UTIL_KEEP_ERRNO;
    uint64_t count;

    snapshot_wait_begin(queue->shown);
    ssize_t size = read(queue->fd, &count, sizeof(count));
    snapshot_wait_end(queue->shown);
    return size < 0 ? -errno : 0;
}

/* Returns 0 if the list has a member, and -EAGAIN if the count was taken back meanwhile. */
static int check_member(const struct verbs_queue *queue)
{
    if (!util_list_empty(&queue->events))
        return 0;
    return queue->hung_up
               ? util_refuse(EIO, "there will be no more events: the device has been removed")
               : -EAGAIN;
}

void verbs_raise(struct ibv_context *context, struct verbs_object *object,
                 struct ibv_async_event event)
{
    struct verbs_queue *queue = &verbs_ucontext(context)->async;
    struct async_event *member =
        queue->fd < 0 || verbs_device(context)->faults.health == FAULT_REMOVED
            ? NULL
            : malloc(sizeof(*member));

    if (!member)
        return;
    member->object = object;
    member->event = event;
    pthread_mutex_lock(&queue->lock);
    util_list_append(&queue->events, &member->node);
    util_list_init(&member->object_node);
    if (object)
        util_list_append(&object->unread_events, &member->object_node);
    count_async_events(queue, 1);
    pthread_mutex_unlock(&queue->lock);
    give_count(queue);
}

void verbs_qp_event(struct verbs_qp *qp, enum ibv_event_type event)
{
    if (!qp->closed)
        verbs_raise(qp->ibv.context, &qp->object,
                    (struct ibv_async_event){.element.qp = &qp->ibv, .event_type = event});
}

void verbs_withdraw_events(struct ibv_context *context, struct verbs_object *object)
{
    util_list_for_each (member, &object->unread_events, struct async_event, object_node) {
        free_event(member);
        count_async_events(&verbs_ucontext(context)->async, -1);
        take_back_count(&verbs_ucontext(context)->async);
    }
}

void verbs_async_close(struct verbs_ucontext *ucontext)
{
    drop_async_events(ucontext);
    verbs_unpublish(&ucontext->async.shown->block);
    util_close(&ucontext->async.fd);
}

static int take_async_event(struct verbs_queue *queue, struct ibv_async_event *event)
{
    int error = check_member(queue);

    if (error)
        return error;
    struct async_event *member = util_list_first(&queue->events, struct async_event, node);
    if (member->object)
        shown_events_of(member->object)->read = ++member->object->events;
    *event = member->event;
    free_event(member);
    count_async_events(queue, -1);
    queue->shown->read++;
    return 0;
}

int verbs_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    struct verbs_queue *queue = &verbs_ucontext(context)->async;
    int error;

    while (!(error = verbs_queue_take_count(queue)) &&
           (error = VERBS_LOCKED(context, take_async_event(queue, event))) == -EAGAIN)
        continue;
    return error;
}

static void acknowledge(pthread_mutex_t *mutex, pthread_cond_t *cond, uint32_t *acknowledged,
                        struct snapshot_events *shown, unsigned count)
{
    pthread_mutex_lock(mutex);
    shown->acknowledged = *acknowledged += count;
    pthread_cond_signal(cond);
    pthread_mutex_unlock(mutex);
}

void verbs_ack_async_event(struct ibv_async_event *event)
{
    struct ibv_cq *cq = event->element.cq;
    struct ibv_qp *qp = event->element.qp;
    struct ibv_srq *srq = event->element.srq;

    switch (event->event_type) {
    case IBV_EVENT_CQ_ERR:
        acknowledge(&cq->mutex, &cq->cond, &cq->async_events_completed,
                    &verbs_cq(cq)->shown->async_events, 1);
        break;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_SQ_DRAINED:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
        acknowledge(&qp->mutex, &qp->cond, &qp->events_completed,
                    &verbs_qp(qp)->shown->async_events, 1);
        break;
    case IBV_EVENT_SRQ_LIMIT_REACHED:
        acknowledge(&srq->mutex, &srq->cond, &srq->events_completed,
                    &verbs_srq(srq)->shown->async_events, 1);
        break;
    default:
        break;
    }
}

void verbs_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
    acknowledge(&cq->mutex, &cq->cond, &cq->comp_events_completed, &verbs_cq(cq)->shown->events,
                count);
}

void verbs_await_acks(const char *verb, pthread_mutex_t *mutex, pthread_cond_t *cond,
                      const uint32_t *acknowledged, uint32_t read)
{
    pthread_mutex_lock(mutex);
    if ((int32_t)(read - *acknowledged) > 0)
        util_explain(
            "%s waits until every event is acknowledged: %u were read, and %u acknowledged "
            "with ibv_ack_cq_events or ibv_ack_async_event",
            verb, read, *acknowledged);
    while ((int32_t)(read - *acknowledged) > 0)
        pthread_cond_wait(cond, mutex);
    pthread_mutex_unlock(mutex);
}

int verbs_create_comp_channel(struct ibv_context *context, struct ibv_comp_channel **out)
{
    ENGINE_HOLD(verbs_engine(context));
    struct verbs_channel *channel = util_alloc_apart(sizeof(*channel));

    if (!channel)
        return -ENOMEM;
    int error = verbs_queue_open(&channel->queue);
    if (error) {
        free(channel);
        return error;
    }
    channel->ibv = (struct ibv_comp_channel){.context = context, .fd = channel->queue.fd};
    channel->engine = verbs_engine(context);
    verbs_adopt(context, &channel->object, VERBS_CHANNEL);
    verbs_publish_channel(channel);
    *out = &channel->ibv;
    return 0;
}

int verbs_destroy_comp_channel(struct ibv_comp_channel *handle)
{
    ENGINE_HOLD(verbs_engine(handle->context));
    struct verbs_channel *channel = verbs_channel(handle);
    int error = verbs_check_unused(&channel->object, "ibv_destroy_comp_channel", "CQs");

    if (error)
        return error;
    verbs_disown(&channel->object);
    verbs_unpublish(&channel->queue.shown->block);
    util_close(&channel->queue.fd);
    channel->destroyed = true;
    if (!channel->servers)
        free(channel);
    return 0;
}

void verbs_notify_channel(struct verbs_cq *cq)
{
    struct verbs_channel *channel = verbs_channel(cq->ibv.channel);
    struct verbs_queue *queue = &channel->queue;

    __atomic_store_n(&channel->engine, cq->engine, __ATOMIC_RELEASE);
    pthread_mutex_lock(&queue->lock);
    if (cq->events_queued++ == 0)
        util_list_append(&queue->events, &cq->channel_node);
    cq->shown->unread_events = cq->events_queued;
    __atomic_fetch_add(&channel->events, 1, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&queue->lock);
    if (!engine_sleeper_takes_event(cq->engine, queue))
        give_count(queue);
}

void verbs_leave_channel(struct verbs_cq *cq)
{
    struct verbs_channel *channel = verbs_channel(cq->ibv.channel);

    __atomic_fetch_sub(&channel->events, cq->events_queued, __ATOMIC_RELAXED);
    for (; cq->events_queued; cq->events_queued--)
        take_back_count(&channel->queue);
    cq->shown->unread_events = 0;
    util_list_remove(&cq->channel_node);
    channel->ibv.refcnt = (int)--channel->object.users;
}

static int take_cq_event(struct verbs_queue *queue, struct ibv_cq **out, void **cq_context)
{
    int error = check_member(queue);

    if (error)
        return error;
    struct verbs_cq *cq = util_list_first(&queue->events, struct verbs_cq, channel_node);
    util_list_remove(&cq->channel_node);
    if (--cq->events_queued)
        util_list_append(&queue->events, &cq->channel_node);
    cq->shown->unread_events = cq->events_queued;
    cq->shown->events.read = ++cq->events_read;
    *out = &cq->ibv;
    *cq_context = cq->ibv.cq_context;
    return 0;
}

int verbs_take_cq_event(struct verbs_channel *channel, struct ibv_cq **out, void **cq_context)
{
    pthread_mutex_lock(&channel->queue.lock);
    int error = take_cq_event(&channel->queue, out, cq_context);

    if (!error)
        __atomic_fetch_sub(&channel->events, 1, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&channel->queue.lock);
    return error;
}
