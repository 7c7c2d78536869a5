/* RPC over RDMA (RFC 8166), and NFS's procedures and operations. */
#include "inspect/decode/upper.h"
#include "wire/bytes.h"

enum {
    RDMA_MSG = 0,
    RDMA_NOMSG = 1,
    RDMA_ERROR = 4,
    SEGMENT_SIZE = 16,
    RPC_CALL = 0,
    RPC_REPLY = 1,
    NFS_PROGRAM = 100003,
    OPERATIONS_MAX = 8,
};

static const char *const nfs3[] = {
    "NULL",    "GETATTR",     "SETATTR", "LOOKUP", "ACCESS",   "READLINK", "READ",   "WRITE",
    "CREATE",  "MKDIR",       "SYMLINK", "MKNOD",  "REMOVE",   "RMDIR",    "RENAME", "LINK",
    "READDIR", "READDIRPLUS", "FSSTAT",  "FSINFO", "PATHCONF", "COMMIT",
};

/* A COMPOUND gives no lengths, so it can be followed only through arguments of a known shape. */
enum {
    STOP = -1,
    OPAQUE = -2,
    BITMAP = -3,
};

static const struct operation {
    const char *name;
    int arguments; /* their size, or one of the above */
} nfs4[] = {
    [3] = {"ACCESS", 4},
    [4] = {"CLOSE", 20},
    [5] = {"COMMIT", 12},
    [6] = {"CREATE", STOP},
    [8] = {"DELEGRETURN", 16},
    [9] = {"GETATTR", BITMAP},
    [10] = {"GETFH", 0},
    [11] = {"LINK", OPAQUE},
    [12] = {"LOCK", STOP},
    [13] = {"LOCKT", STOP},
    [14] = {"LOCKU", STOP},
    [15] = {"LOOKUP", OPAQUE},
    [16] = {"LOOKUPP", 0},
    [18] = {"OPEN", STOP},
    [20] = {"OPEN_CONFIRM", 20},
    [22] = {"PUTFH", OPAQUE},
    [24] = {"PUTROOTFH", 0},
    [25] = {"READ", 28},
    [26] = {"READDIR", STOP},
    [27] = {"READLINK", 0},
    [28] = {"REMOVE", OPAQUE},
    [29] = {"RENAME", STOP},
    [30] = {"RENEW", 8},
    [31] = {"RESTOREFH", 0},
    [32] = {"SAVEFH", 0},
    [33] = {"SECINFO", OPAQUE},
    [34] = {"SETATTR", STOP},
    [35] = {"SETCLIENTID", STOP},
    [36] = {"SETCLIENTID_CONFIRM", 16},
    [38] = {"WRITE", STOP},
    [41] = {"BIND_CONN_TO_SESSION", STOP},
    [42] = {"EXCHANGE_ID", STOP},
    [43] = {"CREATE_SESSION", STOP},
    [44] = {"DESTROY_SESSION", 16},
    [50] = {"LAYOUTGET", STOP},
    [52] = {"SECINFO_NO_NAME", 4},
    [53] = {"SEQUENCE", 32},
    [57] = {"DESTROY_CLIENTID", 8},
    [58] = {"RECLAIM_COMPLETE", 4},
    [59] = {"ALLOCATE", 32},
    [60] = {"COPY", STOP},
    [68] = {"READ_PLUS", 28},
    [69] = {"SEEK", 28},
};

static bool word(struct wire_cursor *cursor, uint32_t *value)
{
    const uint8_t *at = wire_take(cursor, 4);

    *value = at ? wire_get32(at) : 0;
    return at;
}

/* Steps over a count, and that many units padded to four bytes. */
static bool skip_array(struct wire_cursor *cursor, size_t unit)
{
    uint32_t count;

    return word(cursor, &count) && count <= cursor->left &&
           wire_take(cursor, util_align(count * unit, 4));
}

struct transport {
    uint32_t xid, credits, type;
    uint32_t chunks[3]; /* in the Read list, the Write list and the Reply chunk */
};

static bool read_transport(struct wire_cursor *cursor, struct transport *header)
{
    uint32_t version, more;

    *header = (struct transport){0};
    if (!word(cursor, &header->xid) || !word(cursor, &version) || version != 1 ||
        !word(cursor, &header->credits) || !word(cursor, &header->type))
        return false;
    if (header->type > RDMA_NOMSG)
        return header->type == RDMA_ERROR;
    for (size_t list = 0; list < 3; list++) {
        do {
            if (!word(cursor, &more) || more > 1 ||
                (more && !(list ? skip_array(cursor, SEGMENT_SIZE)
                                : wire_take(cursor, 4 + SEGMENT_SIZE) != NULL)))
                return false;
            header->chunks[list] += more;
        } while (more && list < 2);
    }
    return true;
}

/* The XID stands twice, once in each header. */
static bool proves(const struct inspect_session *session, const struct inspect_message *message)
{
    struct wire_cursor cursor = wire_cursor(message->bytes, message->captured);
    struct transport header;
    const uint8_t *call;

    (void)session;
    return read_transport(&cursor, &header) && header.type == RDMA_MSG &&
           (call = wire_take(&cursor, 12)) && wire_get32(call) == header.xid &&
           wire_get32(call + 4) == RPC_CALL && wire_get32(call + 8) == 2;
}

static void decode_compound(struct wire_cursor *cursor, struct inspect_upper *upper)
{
    uint32_t count, number;

    /* The credential, the verifier, the tag and the minor version. */
    if (!wire_take(cursor, 4) || !skip_array(cursor, 1) || !wire_take(cursor, 4) ||
        !skip_array(cursor, 1) || !skip_array(cursor, 1) || !wire_take(cursor, 4) ||
        !word(cursor, &count))
        return;
    for (uint32_t i = 0; i < count; i++) {
        if (i == OPERATIONS_MAX || !word(cursor, &number) || number >= WIRE_COUNT(nfs4) ||
            !nfs4[number].name) {
            inspect_upper_say(upper, "...");
            return;
        }

        int size = nfs4[number].arguments;

        inspect_upper_say(upper, nfs4[number].name);
        if (size == STOP || !(size >= 0 ? wire_take(cursor, (size_t)size) != NULL
                                        : skip_array(cursor, size == BITMAP ? 4 : 1)))
            cursor->left = 0;
    }
}

static void decode_call(struct wire_cursor *cursor, struct inspect_upper *upper)
{
    const uint8_t *at = wire_take(cursor, 16);

    inspect_upper_say(upper, "Call");
    if (!at)
        return;

    uint32_t program = wire_get32(at + 4), version = wire_get32(at + 8);
    uint32_t procedure = wire_get32(at + 12);
    bool nfs = program == NFS_PROGRAM && (version == 3 || version == 4);

    inspect_upper_add(upper, "program", program, nfs ? 0 : INSPECT_FIELD_BRIEF);
    inspect_upper_add(upper, "version", version, 0);
    inspect_upper_add(upper, "procedure", procedure, nfs ? 0 : INSPECT_FIELD_BRIEF);
    if (!nfs)
        return;
    inspect_upper_say(upper, version == 3 ? "NFSv3" : "NFSv4");
    if (version == 3 || !procedure) {
        inspect_upper_say(upper, WIRE_NAME(nfs3, procedure, "procedure"));
    } else {
        inspect_upper_say(upper, "COMPOUND");
        decode_compound(cursor, upper);
    }
}

static bool decode(const struct inspect_session *session, const struct inspect_message *message,
                   struct inspect_upper *upper)
{
    struct wire_cursor cursor = wire_cursor(message->bytes, message->captured);
    struct transport header;
    const uint8_t *at;

    (void)session;
    if (!read_transport(&cursor, &header))
        return false;
    inspect_upper_add(upper, "xid", header.xid, INSPECT_FIELD_HEX | INSPECT_FIELD_BRIEF);
    inspect_upper_add(upper, "credits", header.credits, 0);
    inspect_upper_add(upper, "read_chunks", header.chunks[0], 0);
    inspect_upper_add(upper, "write_chunks", header.chunks[1], 0);
    inspect_upper_add(upper, "reply_chunks", header.chunks[2], 0);
    if (header.type != RDMA_MSG)
        inspect_upper_say(upper, header.type == RDMA_NOMSG ? "RDMA_NOMSG" : "RDMA_ERROR");
    else if (!(at = wire_take(&cursor, 8)))
        inspect_upper_say(upper, "RDMA_MSG");
    else if (wire_get32(at + 4) == RPC_REPLY)
        inspect_upper_say(upper, "Reply");
    else
        decode_call(&cursor, upper);
    return true;
}

const struct inspect_upper_reader inspect_rpc_reader = {"NFS/RDMA", "nfs", proves, decode};
