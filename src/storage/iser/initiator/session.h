/* The initiator. A session has one connection at a time, and all work happens in its caller. */
#pragma once

#include "common/util/table.h"
#include "storage/iser/link.h"
#include "storage/iser/login.h"
#include "storage/iser/url.h"
#include "storage/scsi/codes.h"

#define ISER_SLOTS (ISER_QUEUE_DEPTH + 1) /* the last is for a request that is not a command */
#define ISER_ATTEMPTS_MAX 8               /* through unit attentions and lost connections */
#define ISER_LOGOUT_TIME (5 * UTIL_SECOND)

enum iser_session_state {
    ISER_OFFLINE,
    ISER_CONNECTING,
    ISER_NEGOTIATING,
    ISER_ONLINE,
    ISER_RECONNECT_WAIT, /* between two tries to connect again */
};

enum iser_command_state {
    ISER_IDLE,
    ISER_QUEUED,
    ISER_SENT,
    ISER_ENDED, /* it is called back as soon as the link has done with its data */
};

/* Memory that the caller has registered. It gets a memory region for each direction in which it is
 * used, with that right alone. Those belong to the present link. */
struct iser_region {
    struct util_list node;
    struct iser_buffer readable, writable; /* by the target */
};

/* What we know of a LUN's write cache. */
struct iser_cache {
    uint64_t writes,
        flushed;           /* acknowledged writes without FUA, and how many of them are settled */
    bool reports_power_on; /* the LUN has given that unit attention, so it would after a restart */
    bool lost;             /* the next flush must fail */
};

enum iser_logout_state {
    ISER_LOGOUT_NONE,
    ISER_LOGOUT_REQUESTED, /* by the target; the commands that it has may finish */
    ISER_LOGOUT_SENT,
};

/* A SCSI command, or another request that has a task tag. */
struct verbena_iser_command {
    struct util_list member; /* in the session's `commands`, if the caller made it */
    struct util_list node;   /* in `queued`, `sent` or `ended` */
    struct verbena_iser_session *session;
    enum iser_command_state state;
    uint8_t bhs[ISCSI_BHS]; /* but for the tag and the sequence numbers */
    uint8_t *data;
    uint32_t length;
    verbena_iser_done *done;
    void *context;

    uint32_t itt, cmd_sn;
    uint64_t deadline;
    unsigned attempts;
    uint64_t busy_since;      /* its first BUSY or TASK SET FULL, or 0 */
    struct iser_cache *cache; /* of its LUN */
    uint64_t writes_before;   /* the cache's `writes` when it was sent */
    unsigned works;           /* the link's, that send its data */
    uint32_t received;
    struct iser_buffer *bounce;

    int result;
    bool has_status, aborting;
    uint8_t status, sense_length, sense[SCSI_SENSE_MAX];
    int64_t residual;
};

struct verbena_iser_session {
    char initiator_name[ISER_NAME_MAX + 1];
    struct iser_credentials credentials;
    uint64_t timeout, reconnect_time;
    bool report_attention;
    char error[2 * ISER_REASON_MAX];
    uint8_t isid[6];

    struct iser_url url; /* with the credentials in force */
    bool discovery;
    struct sockaddr_storage portal, redirection;
    unsigned redirections;
    bool redirected;

    enum iser_session_state state;
    struct iser_link *link;
    struct iser_login login;
    uint64_t deadline;     /* of the state, or of a command window that stays closed */
    uint64_t give_up_time; /* of reconnecting; 0 during a first login */
    int loss;              /* the negative errno that last ended a connection */
    char loss_reason[2 * ISER_REASON_MAX];
    uint64_t resume_time; /* unless 0, no command is sent before it */
    enum iser_logout_state logout;
    uint64_t logout_deadline; /* of that state */
    uint32_t cmd_sn, max_cmd_sn, exp_stat_sn, last_tag;

    int poller, timer;
    struct iser_watch timer_watch;
    uint64_t timer_due, last_work;
    bool timer_expired;
    bool polled;     /* the caller has the descriptor, so the link must always be left armed */
    bool processing; /* we are in a callback */

    struct util_list commands, queued, sent, ended, regions;
    struct verbena_iser_command *slots[ISER_SLOTS];
    unsigned commands_sent;
    struct iser_pairs text;                /* what Text Responses have brought */
    struct util_table geometry;            /* of struct verbena_iser_lun_info, by LUN */
    struct util_table caches;              /* of struct iser_cache, by LUN */
    char cached_target[ISER_NAME_MAX + 1]; /* whose they are */
};

/* session.c */
int iser_session_fail(struct verbena_iser_session *session, int error, const char *format, ...)
    UTIL_PRINTF(3, 4);

/* 0 if the session is logged in, or is about to be again, and a call may wait. */
int iser_session_check(struct verbena_iser_session *session, bool waits);

/* Sends what can be sent, and sets the timer. */
void iser_session_push(struct verbena_iser_session *session);

/* Makes progress until the command is idle. Returns its result. */
int iser_session_await(struct verbena_iser_session *session, struct verbena_iser_command *command);

/* Logs in to `url`, which the session has been given. */
int iser_session_open(struct verbena_iser_session *session);

/* Drops the connection for good; what is in flight ends with `error`, a positive errno. */
void iser_session_close(struct verbena_iser_session *session, int error, const char *reason);

/* command.c */
void iser_command_init(struct verbena_iser_command *command, struct verbena_iser_session *session);
void iser_command_end(struct verbena_iser_command *command, int result);
void iser_commands_send(struct verbena_iser_session *session);
void iser_commands_receive(struct verbena_iser_session *session, const struct iser_pdu *pdu);
void iser_command_work_done(void *session, void *command);

/* The link has been shut. With `retry`, SCSI commands go back in the queue; all else ends. */
void iser_commands_requeue_or_fail(struct verbena_iser_session *session, bool retry);

/* Makes the session's error that of a command that has failed. */
void iser_command_explain(const struct verbena_iser_command *command);

/* Calls back the commands that have ended, and returns their number. */
int iser_commands_deliver(struct verbena_iser_session *session);

/* Sends a request that is not a SCSI command, and waits. Its answer's code is in `status`. */
int iser_request(struct verbena_iser_command *request);

/* cache.c */

/* The LUN's entry, which is made if need be. NULL without memory. */
struct iser_cache *iser_cache_of(struct verbena_iser_session *session, uint32_t lun);

/* Accounts for a command's status, and returns its result: -ESTALE for a flush after lost writes.
 */
int iser_cache_complete(struct verbena_iser_command *command, int result);
void iser_caches_disconnected(struct verbena_iser_session *session);
void iser_caches_forget(struct verbena_iser_session *session);

/* recovery.c */

/* Whether an ended command is to be sent again. It may set the session's `resume_time`. */
bool iser_command_retries(struct verbena_iser_command *command);
void iser_async_message(struct verbena_iser_session *session, const uint8_t *bhs);

/* Takes the next step of a logout that the target has requested, if one is due. */
void iser_logout_progress(struct verbena_iser_session *session);

/* regions.c */

/* Finds registered memory with that access for the command's data. NULL if none can be had. */
const struct iser_buffer *iser_regions_map(struct verbena_iser_command *command,
                                           enum iser_access access, uint8_t **bytes);

/* Takes every region off the link, which is about to go. */
void iser_regions_detach(struct verbena_iser_session *session);

/* disk.c */

/* Sets a READ or a WRITE of whole blocks, in the shortest CDB that can say it. */
int iser_command_set_transfer(struct verbena_iser_command *command, uint32_t lun, bool writes,
                              uint32_t block_size, void *data, uint32_t length, uint64_t offset);

/* Fails unless the command has moved all of its data. */
int iser_command_check_whole(struct verbena_iser_command *command);

/*
 * GET LBA STATUS: `*blocks` from `lba` on are all deallocated, or are all to be taken as mapped.
 * If the target refuses the command, that is UINT64_MAX mapped blocks.
 */
int iser_lba_status(struct verbena_iser_session *session, uint32_t lun, uint64_t lba,
                    bool *deallocated, uint64_t *blocks);

/* The longest transfer to ask of that LUN. */
uint32_t iser_transfer_size(const struct verbena_iser_lun_info *info);
void iser_geometry_forget(struct verbena_iser_session *session);
