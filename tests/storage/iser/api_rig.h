/* A target in a thread, with a store whose calls a test can hold up or fail, and a session to it.
 */
#pragma once

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <verbena/iser.h>

#define NAME "iqn.2026-01.com.example:api"
#define DISK_SIZE (16U << 20)
#define PATIENCE_MS 60000

enum call {
    READ,
    WRITE,
    FLUSH,
    CALLS
};

struct rig {
    const char *scheme, *address; /* from the command line */
    int port;
    char url[128];
    uint8_t disk[DISK_SIZE];
    struct verbena_iser_target *target;
    pthread_t thread;
    struct verbena_iser_session *session;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool held[CALLS];
    int error[CALLS];
    unsigned entered[CALLS];
};

extern struct rig rig;

/* cmocka's fixtures. */
int rig_up(void **state);
int rig_down(void **state);

void rig_start_target(void);
void rig_stop_target(void);
struct verbena_iser_session *rig_log_in(void);

/* While a kind of call is held, the store does not return from it. */
void rig_hold(enum call call, bool held);
void rig_fail(enum call call, int error);
unsigned rig_entered(enum call call);

/* Waits until the store has had that many such calls. */
void rig_await_entered(enum call call, unsigned count);
