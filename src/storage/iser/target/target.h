/*
 * The target. One thread owns everything here; the workers only run tasks' SCSI commands.
 * A session has one connection, so the two are one struct.
 */
#pragma once

#include <stdatomic.h>

#include "storage/iser/link.h"
#include "storage/iser/login.h"
#include "storage/iser/target/workers.h"
#include "storage/scsi/disk.h"

#define ISER_CONNECTIONS_MAX 256
#define ISER_PORTALS_MAX 8
#define ISER_DEFERRED_MAX 16
#define ISER_REMEMBERED_PORTS 4096

struct iser_portal {
    struct verbena_iser_target *target;
    struct iser_watch socket_watch, events_watch;
    int socket;
    uint64_t resume_time; /* unless 0: accepting failed, and is tried again then */
    struct rdma_event_channel *events;
    struct rdma_cm_id *id;
};

/* An initiator's name and ISID. */
struct iser_initiator_port {
    uint64_t id;
    uint8_t reported[SCSI_DISKS_MAX / 8]; /* a bit for each LUN that has reported its power on */
};

struct verbena_iser_target {
    char name[ISER_NAME_MAX + 1];
    struct iser_credentials credentials;
    struct scsi_target scsi;
    void (*log)(void *context, const char *line);
    void *log_context;
    /* Optional: returns NULL if the new link's peer may log in, and else a constant phrase. */
    const char *(*screen)(const struct iser_link *link);
    char error[ISER_REASON_MAX];

    int poller, wake_fd;
    struct iser_watch wake_watch;
    struct iser_workers workers;
    struct iser_portal portals[ISER_PORTALS_MAX];
    unsigned portal_count;
    struct util_list connections;
    unsigned connection_count;
    unsigned aborting; /* aborted tasks that a worker still has */
    struct iser_initiator_port ports[ISER_REMEMBERED_PORTS];
    unsigned next_port;
    uint16_t last_tsih;
    uint64_t now, last_work;
    atomic_bool stop_wanted;
    bool stopping;
};

enum iser_phase {
    ISER_LOGGING_IN,
    ISER_SERVING,
    ISER_CLOSING, /* it takes no more requests, and closes when the last answer is out */
};

struct iser_connection {
    struct util_list node;
    struct verbena_iser_target *target;
    struct iser_link *link;
    enum iser_phase phase;
    uint64_t deadline; /* to log in, to leave, or to check that the peer lives */
    struct iser_login login;
    struct scsi_nexus nexus;
    uint32_t stat_sn, exp_cmd_sn, max_cmd_sn;
    struct iser_initiator_port port;
    bool attention_unacknowledged;
    uint32_t attention_stat_sn;

    struct util_list tasks, waiting, spare; /* of struct iser_task */
    unsigned task_count;
    unsigned started;       /* tasks that have left `waiting` and have no answer yet */
    size_t held;            /* bytes of the buffers of tasks that have left `waiting` */
    bool ordered_task;      /* the one that has started is ORDERED */
    bool fenced;            /* it replaces a session whose tasks have not all stopped */
    unsigned aborted_reads; /* aborted tasks whose RDMA Read has not completed */
    uint32_t last_ttt;
    int last_store_error;

    /* Answers to task management and logout, which wait until no task is aborting. */
    uint8_t deferred[ISER_DEFERRED_MAX][ISCSI_BHS];
    unsigned deferred_count;
};

/* target.c */
int iser_target_fail(struct verbena_iser_target *target, int error, const char *format, ...)
    UTIL_PRINTF(3, 4);
void iser_target_log(const struct verbena_iser_target *target, const char *format, ...)
    UTIL_PRINTF(2, 3);

/* One round of work, which may wait for some. */
void iser_target_step(struct verbena_iser_target *target, bool may_wait);

/* portal.c */

/* Accepts again if its back-off is over. Returns when to call it next, or UTIL_NEVER. */
uint64_t iser_portal_resume(struct iser_portal *portal);
void iser_portal_close(struct iser_portal *portal);

/* connection.c */

/* Takes over a link that is connected or has failed. */
void iser_connection_start(struct verbena_iser_target *target, struct iser_link *link);

/*
 * Ends a connection that has no session, so that its place is free: one whose login will be denied,
 * or else the oldest. False if there is none.
 */
bool iser_connection_evict(struct verbena_iser_target *target);

/* Does what is due. Returns whether the link had work. The connection may be gone afterwards. */
bool iser_connection_serve(struct iser_connection *connection, bool arm);
void iser_connection_drain(struct iser_connection *connection);
void iser_connection_log(const struct iser_connection *connection, const char *format, ...)
    UTIL_PRINTF(2, 3);

/* Ends the connection for breaking the protocol. */
void iser_connection_fault(struct iser_connection *connection, const char *what);

/* Fills in the sequence numbers; a PDU that has status uses up a StatSN. */
void iser_connection_put_sequence(struct iser_connection *connection, uint8_t *bhs,
                                  bool has_status);

/* attention.c */

/* After a login. */
void iser_attention_restore(struct iser_connection *connection);

/* The next status carries the LUN's power-on unit attention. */
void iser_attention_sent(struct iser_connection *connection, uint32_t lun);
void iser_attention_acknowledge(struct iser_connection *connection, uint32_t exp_stat_sn);

/* task.c */
void iser_task_command(struct iser_connection *connection, const struct iser_pdu *pdu);
void iser_task_data_out(struct iser_connection *connection, const struct iser_pdu *pdu);
void iser_task_work_done(void *connection, void *task);
void iser_task_executed(struct iser_job *job);
void iser_tasks_start(struct iser_connection *connection);
void iser_tasks_free(struct iser_connection *connection);

#define ISER_EVERY_LUN (SCSI_NO_LUN - 1)

/* With `tell`, each task ends with TASK ABORTED instead of no response. */
void iser_tasks_abort(struct iser_connection *connection, uint32_t lun, bool tell);
bool iser_task_abort(struct iser_connection *connection, uint32_t itt);
