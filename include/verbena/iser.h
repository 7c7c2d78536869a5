/*
 * libverbena-iser: an iSCSI initiator and target, over RDMA (iSER, RFC 7145) or TCP (RFC 7143).
 *
 * It calls only libibverbs and librdmacm, so it runs on any RoCE, iWARP or InfiniBand device.
 *
 * A function that returns int gives a negative errno when it fails, and leaves a sentence for
 * people in verbena_iser_error or verbena_iser_target_error. One thread at a time may use a session
 * with its commands, or a target. Structs that may grow are passed with their size.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- The initiator ---- */

struct verbena_iser_session;
struct verbena_iser_command;

/* Returns NULL, with errno set, if memory or descriptors have run out. */
struct verbena_iser_session *verbena_iser_session_new(void);

/* Drops the connection, and frees the session's commands without calling them back. */
void verbena_iser_session_free(struct verbena_iser_session *session);

/* Why the last call failed, or the command that is being called back. It never holds a secret. */
const char *verbena_iser_error(const struct verbena_iser_session *session);

enum verbena_iser_text_setting {
    VERBENA_ISER_INITIATOR_NAME = 1,
    /* CHAP, with which the initiator proves itself. */
    VERBENA_ISER_CHAP_USER = 2,
    VERBENA_ISER_CHAP_SECRET = 3,
    /* Mutual CHAP, with which the target does. */
    VERBENA_ISER_CHAP_TARGET_USER = 4,
    VERBENA_ISER_CHAP_TARGET_SECRET = 5,
};

enum verbena_iser_number_setting {
    /* How long a login or a command may take; 30000 at first. A timeout drops the connection. */
    VERBENA_ISER_TIMEOUT_MS = 1,
    /* How long to try logging in again after losing the connection; 0 at first, for never. */
    VERBENA_ISER_RECONNECT_MS = 2,
    /* 1 ends a command at a unit attention. At 0, as at first, the command is sent again. */
    VERBENA_ISER_REPORT_ATTENTION = 3,
};

/* Texts are copied and hold at most 255 bytes; NULL or "" restores the default. */
int verbena_iser_set_text(struct verbena_iser_session *session,
                          enum verbena_iser_text_setting setting, const char *value);
int verbena_iser_set_number(struct verbena_iser_session *session,
                            enum verbena_iser_number_setting setting, uint32_t value);

/*
 * Asks the portal at iser://HOST[:PORT] or iscsi://HOST[:PORT] for its targets, and calls `found`
 * with each name and each of its HOST:PORT addresses. The session must not be logged in, and
 * `found` may use it. Returns the number of calls.
 */
int verbena_iser_discover(struct verbena_iser_session *session, const char *url,
                          void (*found)(void *context, const char *name, const char *address),
                          void *context);

/*
 * Logs in to iser://[USER%SECRET@]HOST[:PORT]/NAME[/LUN], or the same with iscsi://. Returns the
 * URL's LUN, or 0 if it has none. Errors include -EINVAL (the URL), -ENODEV (no RDMA device),
 * -ECONNREFUSED, -ETIMEDOUT, -ENOENT (no such target) and -EACCES.
 */
int verbena_iser_login(struct verbena_iser_session *session, const char *url);

/* Waits for the commands in flight, and logs out. The session may then log in again. */
int verbena_iser_logout(struct verbena_iser_session *session);

/* The value that login settled for a key such as "MaxBurstLength"; booleans are 0 and 1. */
int verbena_iser_negotiated(struct verbena_iser_session *session, const char *key, uint32_t *value);

/* Sends a NOP-Out and waits for the answer. */
int verbena_iser_nop(struct verbena_iser_session *session);

/*
 * Lets the target reach this writable memory directly, in the directions that commands use it in,
 * so that data inside it needs no copy. It lasts across logins. Unregistering gives -EBUSY while it
 * is in use.
 */
int verbena_iser_register(struct verbena_iser_session *session, void *memory, size_t length);
int verbena_iser_unregister(struct verbena_iser_session *session, void *memory);

/* Simple calls, which wait. Commands in flight go on meanwhile, and are called back. */

struct verbena_iser_lun_info {
    uint64_t size;         /* in bytes; 0 unless it is a disk */
    uint32_t block_size;   /* 0 unless it is a disk */
    uint32_t max_transfer; /* in bytes; 0 if the target states none below 4 GiB */
    uint8_t device_type;   /* of SPC-4; 0 is a disk */
    bool read_only, write_cache, thin;
    char vendor[9], product[17], revision[5], serial[64]; /* printable ASCII */
    bool unmapped_reads_zeros;                            /* LBPRZ */
};

/* Stores up to `capacity` of the target's LUNs, and returns how many it has. */
int verbena_iser_luns(struct verbena_iser_session *session, uint32_t *luns, size_t capacity);

/* Describes a LUN; `size` is sizeof(*info). -ENXIO if there is no such LUN. */
int verbena_iser_lun_info(struct verbena_iser_session *session, uint32_t lun,
                          struct verbena_iser_lun_info *info, size_t size);

/* `length` and `offset` are bytes, and multiples of the block size. Any length will do. */
int verbena_iser_read(struct verbena_iser_session *session, uint32_t lun, void *data, size_t length,
                      uint64_t offset);
int verbena_iser_write(struct verbena_iser_session *session, uint32_t lun, const void *data,
                       size_t length, uint64_t offset);

/* Gives -ESTALE, once, if a restart of the target may have lost writes since the last flush. */
int verbena_iser_flush(struct verbena_iser_session *session, uint32_t lun);

/* Any SCSI command, and any number of them at once. A command can be used again when it ends. */

enum verbena_iser_direction {
    VERBENA_ISER_NO_DATA = 0,
    VERBENA_ISER_FROM_TARGET = 1,
    VERBENA_ISER_TO_TARGET = 2,
};

struct verbena_iser_command *verbena_iser_command_new(struct verbena_iser_session *session);

/* -EBUSY, and nothing is freed, while the command is in flight. */
int verbena_iser_command_free(struct verbena_iser_command *command);

/* The CDB has 6 to 16 bytes and is copied. The data, of at most 1 GiB, is not. */
int verbena_iser_command_set(struct verbena_iser_command *command, uint32_t lun, const void *cdb,
                             size_t cdb_length, enum verbena_iser_direction direction, void *data,
                             size_t length);

/*
 * `result` is 0 for status GOOD, -EREMOTEIO for any other SCSI status, -ECANCELED after an abort or
 * a reset, -ESTALE as for verbena_iser_flush, -ETIMEDOUT, or what ended the connection. BUSY and
 * TASK SET FULL are retried until the timeout. The data is the caller's again. A callback may
 * submit and free commands; a call that would wait gives it -EDEADLK.
 */
typedef void verbena_iser_done(struct verbena_iser_command *command, int result, void *context);

/* Starts a command. Unless this fails, `done` is called once, from a later call on the session. */
int verbena_iser_submit(struct verbena_iser_command *command, verbena_iser_done *done,
                        void *context);

/* Starts a command, waits for it, and returns its result. */
int verbena_iser_execute(struct verbena_iser_command *command);

/* The SCSI status byte, or -ENODATA if the target gave none. */
int verbena_iser_status(const struct verbena_iser_command *command);

/* Returns the sense key, code and qualifier as 0xKKCCQQ, or 0. `bytes` and `length` may be NULL. */
uint32_t verbena_iser_sense(const struct verbena_iser_command *command, const uint8_t **bytes,
                            size_t *length);

/* How many bytes of the data were not moved; if negative, how many more the CDB called for. */
int64_t verbena_iser_residual(const struct verbena_iser_command *command);

/*
 * Makes progress, and calls back the commands that have ended. Returns their number, having waited
 * up to `timeout_ms` for the first; -1 waits as long as any is in flight.
 */
int verbena_iser_process(struct verbena_iser_session *session, int timeout_ms);

/* Readable when verbena_iser_process has work. It stays the same for the session's life. */
int verbena_iser_fd(struct verbena_iser_session *session);

/* Task management. Both wait; when they succeed, the commands concerned have been called back. */
int verbena_iser_abort(struct verbena_iser_command *command);
int verbena_iser_reset_lun(struct verbena_iser_session *session, uint32_t lun);

/* ---- The target ---- */

struct verbena_iser_target;

/* Returns NULL with errno set; EINVAL if `name` is not an iSCSI name. */
struct verbena_iser_target *verbena_iser_target_new(const char *name);
void verbena_iser_target_free(struct verbena_iser_target *target);
const char *verbena_iser_target_error(const struct verbena_iser_target *target);

/* The four CHAP settings. With a user and a secret, only discovery is open to everyone. */
int verbena_iser_target_set_text(struct verbena_iser_target *target,
                                 enum verbena_iser_text_setting setting, const char *value);

/* `log` gets one line for each login, logout, refusal, lost connection and failure of a store. */
void verbena_iser_target_set_log(struct verbena_iser_target *target,
                                 void (*log)(void *context, const char *line), void *context);

/*
 * A backing store. Each function returns 0 or a negative errno, which becomes sense data, and may
 * be called from several threads at once. Ranges are whole blocks inside the store. Only `read` is
 * required; without `write` the disk is read-only.
 */
struct verbena_iser_store {
    int (*read)(void *context, void *data, size_t length, uint64_t offset);
    int (*write)(void *context, const void *data, size_t length, uint64_t offset);
    /* Makes every finished write durable. Leave it out if `write` does that. */
    int (*flush)(void *context);
    /* Frees a range, which must then read as zeros. After -EOPNOTSUPP zeros are written instead. */
    int (*discard)(void *context, uint64_t length, uint64_t offset);
    /* A read that fails rather than wait. It is tried first, and spares a change of thread. */
    int (*try_read)(void *context, void *data, size_t length, uint64_t offset);
    /* Called by verbena_iser_target_free. */
    void (*close)(void *context);
};

#define VERBENA_ISER_READ_ONLY 1U

/*
 * Both add the next LUN and return its number. `block_size` is a power of two from 512 to 4096; 0
 * takes a block device's own, or else 512. `store_size` is sizeof(*store).
 */
int verbena_iser_target_add_file(struct verbena_iser_target *target, const char *path,
                                 uint32_t block_size, unsigned flags);
int verbena_iser_target_add_store(struct verbena_iser_target *target,
                                  const struct verbena_iser_store *store, size_t store_size,
                                  void *context, uint64_t size, uint32_t block_size);

#define VERBENA_ISER_OVER_RDMA 1U
#define VERBENA_ISER_OVER_TCP 2U

/*
 * Listens at iser://ADDRESS[:PORT] or iscsi://ADDRESS[:PORT]. With no scheme it listens for both,
 * but on iWARP, where iSER has the TCP port. Returns the port, which is chosen if it was 0, and
 * stores the VERBENA_ISER_OVER_ bits in *protocols unless that is NULL. Up to 8 calls.
 */
int verbena_iser_target_listen(struct verbena_iser_target *target, const char *address,
                               unsigned *protocols);

/* Serves until it is stopped; then finishes the commands in progress and flushes every store. */
int verbena_iser_target_run(struct verbena_iser_target *target);

/* May be called from any thread, or from a signal handler. */
void verbena_iser_target_stop(struct verbena_iser_target *target);

#ifdef __cplusplus
}
#endif
