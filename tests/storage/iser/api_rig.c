#include "api_rig.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct rig rig = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

/* The lock also orders the store's memory with the test's. */
static int pass(enum call call, void *to, const void *from, size_t length)
{
    pthread_mutex_lock(&rig.lock);
    rig.entered[call]++;
    while (rig.held[call])
        pthread_cond_wait(&rig.changed, &rig.lock);
    int error = rig.error[call];
    if (!error && length)
        memcpy(to, from, length);
    pthread_mutex_unlock(&rig.lock);
    return error;
}

static int store_read(void *context, void *data, size_t length, uint64_t offset)
{
    return pass(READ, data, rig.disk + offset, length);
}

static int store_write(void *context, const void *data, size_t length, uint64_t offset)
{
    return pass(WRITE, rig.disk + offset, data, length);
}

static int store_flush(void *context)
{
    return pass(FLUSH, NULL, NULL, 0);
}

void rig_hold(enum call call, bool held)
{
    pthread_mutex_lock(&rig.lock);
    rig.held[call] = held;
    pthread_cond_broadcast(&rig.changed);
    pthread_mutex_unlock(&rig.lock);
}

void rig_fail(enum call call, int error)
{
    pthread_mutex_lock(&rig.lock);
    rig.error[call] = error;
    pthread_mutex_unlock(&rig.lock);
}

unsigned rig_entered(enum call call)
{
    pthread_mutex_lock(&rig.lock);
    unsigned count = rig.entered[call];
    pthread_mutex_unlock(&rig.lock);
    return count;
}

void rig_await_entered(enum call call, unsigned count)
{
    for (int waited = 0; rig_entered(call) < count; waited++) {
        assert_true(waited < PATIENCE_MS);
        usleep(1000);
    }
}

static void *serve(void *target)
{
    verbena_iser_target_run(target);
    return NULL;
}

void rig_start_target(void)
{
    struct verbena_iser_store store = {
        .read = store_read, .write = store_write, .flush = store_flush};

    rig.target = verbena_iser_target_new(NAME);
    assert_non_null(rig.target);
    assert_int_equal(
        verbena_iser_target_add_store(rig.target, &store, sizeof(store), NULL, DISK_SIZE, 0), 0);
    snprintf(rig.url, sizeof(rig.url), "%s://%s:%d", rig.scheme, rig.address, rig.port);
    rig.port = verbena_iser_target_listen(rig.target, rig.url, NULL);
    if (rig.port < 0)
        fail_msg("%s", verbena_iser_target_error(rig.target));
    snprintf(rig.url, sizeof(rig.url), "%s://%s:%d/" NAME "/0", rig.scheme, rig.address, rig.port);
    assert_int_equal(pthread_create(&rig.thread, NULL, serve, rig.target), 0);
}

void rig_stop_target(void)
{
    verbena_iser_target_stop(rig.target);
    pthread_join(rig.thread, NULL);
    verbena_iser_target_free(rig.target);
    rig.target = NULL;
}

struct verbena_iser_session *rig_log_in(void)
{
    struct verbena_iser_session *session = verbena_iser_session_new();

    assert_non_null(session);
    if (verbena_iser_login(session, rig.url))
        fail_msg("%s", verbena_iser_error(session));
    /* TEST UNIT READY takes the power-on unit attention. */
    struct verbena_iser_command *command = verbena_iser_command_new(session);
    verbena_iser_command_set(command, 0, (uint8_t[6]){0}, 6, VERBENA_ISER_NO_DATA, NULL, 0);
    assert_int_equal(verbena_iser_execute(command), 0);
    verbena_iser_command_free(command);
    return session;
}

int rig_up(void **state)
{
    memset(rig.entered, 0, sizeof(rig.entered));
    memset(rig.disk, 0, sizeof(rig.disk));
    rig.port = 0;
    rig_start_target();
    rig.session = rig_log_in();
    return 0;
}

int rig_down(void **state)
{
    for (enum call call = 0; call < CALLS; call++) {
        rig_fail(call, 0);
        rig_hold(call, false);
    }
    verbena_iser_session_free(rig.session);
    if (rig.target)
        rig_stop_target();
    return 0;
}
