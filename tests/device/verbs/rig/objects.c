/* Failing, the device, and the objects that the rig destroys. */
#include <arpa/inet.h>
#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <unistd.h>

#include "rig.h"

struct kept {
    struct kept *next;
    void *object;
    int (*destroy)(void *);
};

struct pages {
    void *address;
    size_t length;
};

struct rig rig;
_Thread_local const char *rig_file = "";
_Thread_local int rig_line;
static _Thread_local struct kept *kept;

void rig_fail(const char *format, ...)
{
    char message[512];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(message, sizeof(message), format, arguments);
    va_end(arguments);
    check_fail(rig_file, rig_line, message);
}

void rig_equal(uint64_t got, uint64_t wanted, const char *text, const char *file, int line)
{
    if (got == wanted)
        return;
    rig_file = file;
    rig_line = line;
    rig_fail("%s is %" PRId64 " (%#" PRIx64 "), not %" PRId64 " (%#" PRIx64 ")", text, got, got,
             wanted, wanted);
}

union ibv_gid rig_parse_gid(const char *address)
{
    union ibv_gid gid = {.raw = {[10] = 0xff, 0xff}};

    if (inet_pton(AF_INET, address, &gid.raw[12]) != 1)
        EQUAL(inet_pton(AF_INET6, address, gid.raw), 1);
    return gid;
}

static int find_gid(const char *address)
{
    union ibv_gid wanted = rig_parse_gid(address);
    struct ibv_gid_entry entry;

    for (int i = 0; i < rig.port.gid_tbl_len; i++)
        if (!ibv_query_gid_ex(rig.context, 1, i, &entry, 0) &&
            entry.gid_type == IBV_GID_TYPE_ROCE_V2 && !memcmp(entry.gid.raw, wanted.raw, 16))
            return i;
    rig_fail("the device has no RoCEv2 GID for %s", address);
}

void rig_open(const char *address)
{
    struct ibv_device **devices = MADE(ibv_get_device_list(NULL));

    setlinebuf(stdout);
    CHECK(devices[0]);
    rig.context = MADE(ibv_open_device(devices[0]));
    ibv_free_device_list(devices);
    OK(ibv_query_device(rig.context, &rig.device));
    OK(ibv_query_port(rig.context, 1, &rig.port));
    rig.iwarp = rig.context->device->transport_type == IBV_TRANSPORT_IWARP;
    rig.gid_index = rig.iwarp ? 0 : address ? find_gid(address) : 1;
    OK(ibv_query_gid(rig.context, 1, rig.gid_index, &rig.gid));
    rig.mtu = 128U << rig.port.active_mtu;
    rig.pd = MADE(ibv_alloc_pd(rig.context));
}

void rig_close(void)
{
    rig_release_all();
    OK(ibv_dealloc_pd(rig.pd));
    OK(ibv_close_device(rig.context));
}

void *rig_keep(void *object, int (*destroy)(void *))
{
    struct kept *entry = MADE(malloc(sizeof(*entry)));

    *entry = (struct kept){kept, object, destroy};
    kept = entry;
    return object;
}

void rig_release(void *object)
{
    struct kept **link = &kept;

    while (*link && (*link)->object != object)
        link = &(*link)->next;
    CHECK(*link);

    struct kept entry = **link;

    free(*link);
    *link = entry.next;
    OK(entry.destroy(object));
}

void rig_release_all(void)
{
    while (kept)
        rig_release(kept->object);
}

static int unmap_pages(void *object)
{
    struct pages pages = *(struct pages *)object;

    free(object);
    return munmap(pages.address, pages.length);
}

uint8_t *rig_pages(size_t length)
{
    struct pages *pages = MADE(malloc(sizeof(*pages)));

    pages->length = length;
    pages->address = mmap(NULL, length, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(pages->address != MAP_FAILED);
    rig_keep(pages, unmap_pages);
    return pages->address;
}

struct ibv_pd *rig_pd(void)
{
    return KEEP(ibv_alloc_pd(rig.context), ibv_dealloc_pd);
}

struct ibv_mr *rig_mr(struct ibv_pd *pd, void *address, size_t length, unsigned access)
{
    return KEEP(ibv_reg_mr(pd, address, length, access), ibv_dereg_mr);
}

struct ibv_cq *rig_cq(int entries, struct ibv_comp_channel *channel)
{
    return KEEP(ibv_create_cq(rig.context, entries, &rig, channel, 0), ibv_destroy_cq);
}

struct ibv_comp_channel *rig_channel(void)
{
    return KEEP(ibv_create_comp_channel(rig.context), ibv_destroy_comp_channel);
}

struct ibv_srq *rig_srq(struct ibv_pd *pd, uint32_t depth)
{
    struct ibv_srq_init_attr init = {.attr = {.max_wr = depth, .max_sge = 4}};

    return KEEP(ibv_create_srq(pd, &init), ibv_destroy_srq);
}

struct ibv_ah_attr rig_route(union ibv_gid gid)
{
    return (struct ibv_ah_attr){.grh = {.dgid = gid, .sgid_index = rig.gid_index, .hop_limit = 64},
                                .is_global = 1,
                                .port_num = 1};
}

struct ibv_ah *rig_ah(union ibv_gid gid)
{
    struct ibv_ah_attr route = rig_route(gid);

    return KEEP(ibv_create_ah(rig.pd, &route), ibv_destroy_ah);
}

void rig_fill(void *memory, size_t length, uint64_t seed)
{
    uint8_t *bytes = memory;
    uint64_t word;

    seed = util_seeded(&seed);
    for (; length >= sizeof(word); bytes += sizeof(word), length -= sizeof(word)) {
        word = util_seeded(&seed);
        memcpy(bytes, &word, sizeof(word));
    }
    word = util_seeded(&seed);
    memcpy(bytes, &word, length);
}

void rig_same(const void *got, const void *wanted, size_t length)
{
    const uint8_t *left = got, *right = wanted;

    if (!memcmp(left, right, length))
        return;
    for (size_t i = 0; i < length; i++)
        if (left[i] != right[i])
            rig_fail("byte %zu of %zu is %#x, not %#x", i, length, left[i], right[i]);
    rig_fail("the data was still changing");
}

void rig_zero(const void *memory, size_t length)
{
    const uint8_t *bytes = memory;

    for (size_t i = 0; i < length; i++)
        if (bytes[i])
            rig_fail("byte %zu of %zu was touched", i, length);
}

unsigned rig_count_engines(void)
{
    DIR *tasks = MADE(opendir("/proc/self/task"));
    unsigned count = 0;

    for (struct dirent *task; (task = readdir(tasks));) {
        char path[300], name[16] = "";

        snprintf(path, sizeof(path), "%s/comm", task->d_name);
        int fd = openat(dirfd(tasks), path, O_RDONLY);

        if (fd < 0)
            continue;
        count += read(fd, name, sizeof(name) - 1) > 0 && strcmp(name, "verbena\n") == 0;
        close(fd);
    }
    closedir(tasks);
    return count;
}
