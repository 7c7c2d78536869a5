/* usage: preload_replaced CASE. Takes the memory from under a region, in each way that libc has. */
#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <threads.h>
#include <unistd.h>

#include "device/verbs/rig/rig.h"

void __libc_free(void *block);

enum {
    LENGTH = 64,
    LARGE = 48 << 20,
    SMALL = 60 << 10,
};

static size_t page;
static struct pair spare; /* made beforehand, where the case must not disturb the heap */

static char *map(void *address, size_t length, int flags)
{
    char *memory = mmap(address, length, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);

    CHECK(memory != MAP_FAILED && (!address || memory == address));
    return memory;
}

static struct ibv_mr *region(void *memory, size_t length)
{
    return rig_mr(rig.pd, memory, length, RIG_ACCESS);
}

static enum ibv_wc_status write_to(uint32_t rkey, char *address)
{
    struct pair pair = spare.a ? spare : PAIR();

    spare.a = NULL;
    POST(pair.a, RDMA_WRITE, .length = LENGTH, .address = (uintptr_t)address, .rkey = rkey);
    enum ibv_wc_status status = rig_next(pair.a->send_cq).status;
    if (!status)
        SAME(address, pair.a->data, LENGTH);
    return status;
}

static void reaches(const struct ibv_mr *mr, char *address)
{
    EQUAL(write_to(mr->rkey, address), IBV_WC_SUCCESS);
}

/* There is new memory at the address, which must stay as it is. */
static void misses(const struct ibv_mr *mr, char *address)
{
    memset(address, 0, LENGTH);
    EQUAL(write_to(mr->rkey, address), IBV_WC_REM_ACCESS_ERR);
    ZERO(address, LENGTH);
}

/* Of a region of five pages, `replace` takes the second and then the fourth. */
static void with_holes(void (*replace)(char *address))
{
    char *memory = map(NULL, 5 * page, MAP_PRIVATE);
    struct ibv_mr *mr = region(memory, 5 * page);

    spare = PAIR();
    struct pair used = spare;
    reaches(mr, memory + page);
    spare = used;
    replace(memory + page);
    misses(mr, memory + page);
    replace(memory + 3 * page);
    for (size_t i = 0; i < 5; i++)
        (i % 2 ? misses : reaches)(mr, memory + i * page);
    reaches(region(memory, 5 * page), memory + page);
}

static void by_munmap(char *address)
{
    OK(munmap(address, page));
    map(address, page, MAP_PRIVATE | MAP_FIXED_NOREPLACE);
}

static void by_syscall(char *address)
{
    OK(syscall(SYS_munmap, address, page));
    map(address, page, MAP_PRIVATE | MAP_FIXED_NOREPLACE);
}

static void *in_libc(const char *name)
{
    return MADE(dlsym(MADE(dlopen("libc.so.6", RTLD_NOW)), name));
}

static void by_handle(char *address)
{
    OK(((int (*)(void *, size_t))in_libc("munmap"))(address, page));
    map(address, page, MAP_PRIVATE | MAP_FIXED_NOREPLACE);
}

static void by_mmap(char *address)
{
    map(address, page, MAP_PRIVATE | MAP_FIXED);
}

static void by_madvise(char *address)
{
    OK(madvise(address, page, MADV_DONTNEED));
}

static void by_moving_away(char *address)
{
    CHECK(mremap(address, page, 2 * page, MREMAP_MAYMOVE) != address);
    map(address, page, MAP_PRIVATE | MAP_FIXED_NOREPLACE);
}

static void by_moving_in(char *address)
{
    char *other = map(NULL, page, MAP_PRIVATE);

    CHECK(mremap(other, page, page, MREMAP_MAYMOVE | MREMAP_FIXED, address) == address);
}

static char *attach(char *address, int flags)
{
    int id = shmget(IPC_PRIVATE, page, 0600);
    char *memory = shmat(id, address, flags);

    OK(shmctl(id, IPC_RMID, NULL));
    return memory;
}

static void by_shmat(char *address)
{
    CHECK(attach(address, SHM_REMAP) == address);
}

static void mappings(void)
{
    void (*const ways[])(char *) = {by_munmap,      by_syscall,   by_mmap, by_madvise,
                                    by_moving_away, by_moving_in, by_shmat};

    for (size_t i = 0; i < UTIL_COUNT(ways); i++)
        with_holes(ways[i]);
}

static void through_a_handle(void)
{
    with_holes(by_handle);
}

static void segment(void)
{
    char *memory = attach(NULL, 0);
    struct ibv_mr *mr = region(memory, page);

    OK(shmdt(memory));
    misses(mr, map(memory, page, MAP_PRIVATE | MAP_FIXED_NOREPLACE));
}

static void cut_file(void)
{
    int fd = memfd_create("cut", 0);

    OK(ftruncate(fd, (off_t)(4 * page)));
    char *memory = mmap(NULL, 4 * page, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    struct ibv_mr *mr = region(memory, 4 * page);
    OK(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 1, (off_t)(2 * page)));
    OK(ftruncate(fd, (off_t)(2 * page + 1)));
    OK(ftruncate(fd, (off_t)(4 * page)));
    for (size_t i = 0; i < 4; i++)
        (i % 2 ? misses : reaches)(mr, memory + i * page);
}

#define FILE_NAME "mapped"

static void by_ftruncate(int fd)
{
    OK(ftruncate(fd, 0));
}

static void by_ftruncate_syscall(int fd)
{
    OK(syscall(SYS_ftruncate, fd, 0));
}

static void by_open(int fd UTIL_UNUSED)
{
    OK(close(open(FILE_NAME, O_WRONLY | O_TRUNC)));
}

static void by_openat_syscall(int fd UTIL_UNUSED)
{
    OK(close((int)syscall(SYS_openat, AT_FDCWD, FILE_NAME, O_WRONLY | O_TRUNC)));
}

static void by_creat(int fd UTIL_UNUSED)
{
    OK(close(creat(FILE_NAME, 0600)));
}

static void by_fopen(int fd UTIL_UNUSED)
{
    OK(fclose(MADE(fopen(FILE_NAME, "w"))));
}

static void by_freopen(int fd UTIL_UNUSED)
{
    OK(fclose(MADE(freopen(NULL, "w", MADE(fopen(FILE_NAME, "r"))))));
}

static void by_ftruncate_after_unlink(int fd)
{
    OK(unlink(FILE_NAME));
    by_ftruncate(fd);
}

static char *map_file(int fd)
{
    OK(ftruncate(fd, (off_t)page));
    char *memory = mmap(NULL, page, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    CHECK(memory != MAP_FAILED);
    return memory;
}

static void emptied_file(void)
{
    void (*const ways[])(int) = {
        by_ftruncate, by_ftruncate_syscall,     by_open, by_openat_syscall, by_creat, by_fopen,
        by_freopen,   by_ftruncate_after_unlink};
    int fd = open(FILE_NAME, O_RDWR | O_CREAT, 0600);
    struct ibv_mr *other = region(map_file(open("other", O_RDWR | O_CREAT, 0600)), page);

    for (size_t i = 0; i < UTIL_COUNT(ways); i++) {
        struct ibv_mr *mr = region(map_file(fd), page);

        ways[i](fd);
        OK(ftruncate(fd, (off_t)page));
        misses(mr, mr->addr);
    }
    reaches(other, other->addr);
}

static void shared_memory(void)
{
    char name[32];

    snprintf(name, sizeof(name), "/verbena-test-%d", getpid());
    int fd = shm_open(name, O_RDWR | O_CREAT | O_EXCL, 0600);
    struct ibv_mr *mr = region(map_file(fd), page);
    int again = shm_open(name, O_RDWR | O_TRUNC, 0);
    OK(shm_unlink(name));
    OK(ftruncate(again, (off_t)page));
    misses(mr, mr->addr);

    mr = region(map_file(fd), page);
    OK(madvise(map_file(fd), page, MADV_REMOVE));
    misses(mr, mr->addr);
}

/* Before Linux 6.13 the call fails. */
static void advice_through_a_pidfd(void)
{
    struct ibv_mr *mr = region(map(NULL, page, MAP_PRIVATE), page);
    long advised = syscall(SYS_process_madvise, syscall(SYS_pidfd_open, getpid(), 0),
                           &(struct iovec){mr->addr, page}, 1, MADV_DONTNEED, 0);

    (advised < 0 ? reaches : misses)(mr, mr->addr);
}

static void calls_that_fail(void)
{
    char *memory = map(NULL, 2 * page, MAP_PRIVATE);
    struct ibv_mr *mr = region(memory, 2 * page);
    struct ibv_mr *file = region(map_file(open(FILE_NAME, O_RDWR | O_CREAT, 0600)), page);

    CHECK(mmap(memory, page, PROT_READ, MAP_FIXED | MAP_SHARED, -1, 0) == MAP_FAILED);
    EQUAL(errno, EBADF);
    CHECK(madvise(memory, page, MADV_REMOVE) < 0);
    CHECK(mremap(memory, page, SIZE_MAX / 2, MREMAP_MAYMOVE) == MAP_FAILED);
    reaches(mr, memory);
    CHECK(ftruncate(open(FILE_NAME, O_RDONLY), 0) < 0);
    CHECK(open(FILE_NAME, O_RDWR | O_TRUNC | O_CREAT | O_EXCL, 0600) < 0);
    reaches(file, file->addr);

    /* This one discards the first page before it fails on the second. */
    OK(mlock(memory + page, page));
    CHECK(madvise(memory, 2 * page, MADV_DONTNEED) < 0);
    misses(mr, memory);
    reaches(mr, memory + page);
}

static void window_and_local_use(void)
{
    struct pair pair = PAIR();
    char *memory = map(NULL, page, MAP_PRIVATE);
    struct ibv_mr *mr = rig_mr(rig.pd, memory, page, RIG_ACCESS | IBV_ACCESS_MW_BIND);
    struct ibv_mw *mw = KEEP(ibv_alloc_mw(rig.pd, IBV_MW_TYPE_1), ibv_dealloc_mw);

    OK(ibv_bind_mw(pair.b->qp, mw,
                   &(struct ibv_mw_bind){.send_flags = IBV_SEND_SIGNALED,
                                         .bind_info = {mr, (uintptr_t)memory, page, RIG_REMOTE}}));
    SENT(pair.b, 0, SUCCESS);
    by_mmap(memory);
    EQUAL(write_to(mw->rkey, memory), IBV_WC_REM_ACCESS_ERR);
    POST(pair.a, RDMA_WRITE, .length = LENGTH, .mr = mr);
    SENT(pair.a, 0, LOC_PROT_ERR);
}

static void pages_that_stay(void)
{
    char *memory = map(NULL, 2 * page, MAP_PRIVATE), *shared = map(NULL, page, MAP_SHARED);
    struct ibv_mr *mr = region(memory, page), *shared_mr = region(shared, page);

    OK(munmap(memory + page, page));
    CHECK(mremap(memory, page, 2 * page, MREMAP_MAYMOVE) == memory);
    CHECK(munmap(memory + 1, page) < 0);
    OK(madvise(memory, page, MADV_FREE));
    reaches(mr, memory);
    by_madvise(shared);
    reaches(shared_mr, shared);

    mr = rig_mr(rig.pd, memory, page, RIG_ACCESS | IBV_ACCESS_ON_DEMAND);
    by_munmap(memory);
    reaches(mr, memory);
}

static void the_break(void)
{
    spare = PAIR();
    char *memory = (char *)sbrk((intptr_t)(4 * page)) + 2 * page;
    struct ibv_mr *mr = region(memory, LENGTH);

    CHECK(sbrk(-(intptr_t)(4 * page)) == memory + 2 * page);
    sbrk((intptr_t)(4 * page));
    misses(mr, memory);
}

/* Maps new memory where a block was. */
static char *map_over(uintptr_t address)
{
    map((void *)(address - address % page), page, MAP_PRIVATE | MAP_FIXED_NOREPLACE);
    return (char *)address;
}

static void large_blocks(void)
{
    struct ibv_mr *mr = region(MADE(malloc(LARGE)), LARGE);

    free(mr->addr);
    misses(mr, map_over((uintptr_t)mr->addr));

    mr = region(MADE(malloc(LARGE)), LARGE);
    char *block = realloc(mr->addr, LARGE / 2);
    reaches(mr, block);
    block[LENGTH] = 'x';
    block = MADE(realloc(block, (size_t)LARGE * 2));
    EQUAL(block[LENGTH], 'x');
    misses(mr, map_over((uintptr_t)mr->addr));
    free(block);
}

static void other_ways_to_free(void)
{
    void (*const ways[])(void *) = {free, __libc_free, (void (*)(void *))in_libc("free")};

    for (size_t i = 0; i < UTIL_COUNT(ways); i++) {
        struct ibv_mr *mr = region(MADE(malloc(LARGE)), LARGE);

        ways[i](mr->addr);
        misses(mr, map_over((uintptr_t)mr->addr));
    }
}

/* As a program's own malloc would, which passes its calls on. */
static void realloc_for_a_shim(void)
{
    void *(*resize)(void *, size_t) = (void *(*)(void *, size_t))in_libc("__libc_realloc");
    void *(*allocate)(size_t) = (void *(*)(size_t))in_libc("__libc_malloc");
    struct ibv_mr *mr = region(MADE(allocate(LARGE)), LARGE);
    void *(*next)(void *, size_t) = (void *(*)(void *, size_t))in_libc("realloc");

    void *block = MADE(resize(mr->addr, (size_t)LARGE * 2));
    misses(mr, map_over((uintptr_t)mr->addr));
    __libc_free(MADE(next(region(block, LARGE)->addr, (size_t)LARGE * 3)));
}

/* Whatever the allocator, the region has its old bytes or fails. */
static void any_allocator(void)
{
    for (size_t size = SMALL; size <= LARGE; size *= 9) {
        struct pair pair = PAIR();
        struct ibv_mr *mr = region(MADE(malloc(size)), size);
        char *middle = (char *)mr->addr + size / 2;

        reaches(mr, middle);
        memset(middle, 'x', LENGTH);
        memset(pair.a->data, 0, LENGTH);
        free(mr->addr);
        void *volatile next = malloc(size);
        POST(pair.a, RDMA_READ, .length = LENGTH, .address = (uintptr_t)middle, .rkey = mr->rkey);
        enum ibv_wc_status status = rig_next(pair.a->send_cq).status;
        CHECK(status == IBV_WC_REM_ACCESS_ERR || (!status && pair.a->data[0] == 'x'));
        free(next);
    }
}

static size_t resident_bytes(void)
{
    char text[128] = "";
    int fd = open("/proc/self/statm", O_RDONLY);

    CHECK(read(fd, text, sizeof(text) - 1) > 0);
    OK(close(fd));
    return strtoul(strchr(text, ' '), NULL, 10) * page;
}

static void *free_much_around_a_region(void *unused UTIL_UNUSED)
{
    static char *blocks[4000];

    spare = PAIR();
    for (size_t i = 0; i < UTIL_COUNT(blocks); i++)
        blocks[i] = memset(MADE(malloc(SMALL)), 'x', SMALL);
    struct ibv_mr *mr = region(blocks[UTIL_COUNT(blocks) / 2] + SMALL / 2, LENGTH);
    size_t before = resident_bytes();
    for (size_t i = 0; i < UTIL_COUNT(blocks); i++)
        free(blocks[i]);
    CHECK(resident_bytes() < before / 3);
    EQUAL(*(volatile char *)mr->addr, 'x');
    reaches(mr, mr->addr);
    rig_release_all();
    return NULL;
}

/* The region's block is the last of many. An arena would shrink below it when all are freed. */
static void *fill_and_empty_an_arena(void *count)
{
    static char *blocks[2000];
    size_t last = (uintptr_t)count - 1;

    spare = PAIR();
    for (size_t i = 0; i <= last; i++)
        blocks[i] = MADE(malloc(SMALL));
    struct ibv_mr *mr = region(blocks[last] + SMALL / 2, LENGTH);
    char *memory = mr->addr;
    memory[LENGTH] = 'x';
    for (size_t i = 0; i <= last; i++)
        free(blocks[i]);
    malloc_trim(0);
    EQUAL(*(volatile char *)&memory[LENGTH], 'x');
    reaches(mr, memory);
    rig_release_all();
    return NULL;
}

static void *in_thread(void *(*run)(void *), void *argument)
{
    pthread_t thread;
    void *result;

    OK(pthread_create(&thread, NULL, run, argument));
    OK(pthread_join(thread, &result));
    return result;
}

static void main_arena(void)
{
    fill_and_empty_an_arena((void *)100);
}

static void thread_arena(void)
{
    in_thread(fill_and_empty_an_arena, (void *)100);
}

static void further_heap(void)
{
    in_thread(fill_and_empty_an_arena, (void *)2000);
}

static void main_arena_shrinks(void)
{
    free_much_around_a_region(NULL);
}

static void thread_arena_shrinks(void)
{
    in_thread(free_much_around_a_region, NULL);
}

static void *register_stack(void *unused UTIL_UNUSED)
{
    char *memory = __builtin_alloca(SMALL);
    struct ibv_mr *mr = MADE(ibv_reg_mr(rig.pd, memory, SMALL, RIG_ACCESS));

    reaches(mr, memory);
    rig_release_all();
    return mr;
}

static void stack(void)
{
    struct ibv_mr *mr = in_thread(register_stack, NULL);

    EQUAL(write_to(mr->rkey, mr->addr), IBV_WC_REM_ACCESS_ERR);
    OK(ibv_dereg_mr(mr));
}

static int register_c11_stack(void *mr)
{
    *(void **)mr = register_stack(NULL);
    return 7;
}

static void c11_stack(void)
{
    struct ibv_mr *mr;
    thrd_t thread;
    int result;

    EQUAL(thrd_create(&thread, register_c11_stack, (void *)&mr), thrd_success);
    EQUAL(thrd_join(thread, &result), thrd_success);
    EQUAL(result, 7);
    EQUAL(write_to(mr->rkey, mr->addr), IBV_WC_REM_ACCESS_ERR);
    OK(ibv_dereg_mr(mr));
}

static void library(void)
{
    void *handle = MADE(dlopen("libpreload_buffer.so", RTLD_NOW));
    struct ibv_mr *mr = region(MADE(dlsym(handle, "buffer")), LENGTH);

    OK(dlclose(MADE(dlopen("libpreload_buffer.so", RTLD_NOW))));
    reaches(mr, mr->addr);
    OK(dlclose(handle));
    misses(mr, map_over((uintptr_t)mr->addr));
}

static void many_regions(void)
{
    enum {
        COUNT = 5000
    };
    static struct ibv_mr *regions[COUNT];
    char *memory = map(NULL, COUNT * page, MAP_PRIVATE);

    for (size_t i = 0; i < COUNT; i++)
        regions[i * 37 % COUNT] =
            MADE(ibv_reg_mr(rig.pd, memory + i * 37 % COUNT * page, page, RIG_ACCESS));
    for (size_t i = 0; i < COUNT; i += 2)
        by_madvise(memory + i * page);
    for (size_t i = 0; i < COUNT; i++) {
        if (i % 499 == 0)
            (i % 2 ? reaches : misses)(regions[i], memory + i * page);
        OK(ibv_dereg_mr(regions[i]));
    }
}

static void blocked_signals(void)
{
    struct pair pair = PAIR();
    char *memory = map(NULL, page, MAP_PRIVATE);
    struct ibv_mr *mr = region(memory, page);
    sigset_t mask;

    sigfillset(&mask);
    OK(pthread_sigmask(SIG_BLOCK, &mask, NULL));
    OK(mprotect(memory, page, PROT_NONE));
    REFUSED(ibv_reg_mr(rig.pd, memory, page, RIG_ACCESS), EFAULT);
    POST(pair.a, RDMA_WRITE, .length = LENGTH, .mr = mr);
    SENT(pair.a, 0, LOC_PROT_ERR);
    OK(pthread_sigmask(SIG_BLOCK, NULL, &mask));
    CHECK(sigismember(&mask, SIGSEGV) && sigismember(&mask, SIGBUS));
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
        {"mappings", mappings},
        {"segment", segment},
        {"through_a_handle", through_a_handle},
        {"cut_file", cut_file},
        {"window_and_local_use", window_and_local_use},
        {"pages_that_stay", pages_that_stay},
        {"the_break", the_break},
        {"large_blocks", large_blocks},
        {"main_arena", main_arena},
        {"thread_arena", thread_arena},
        {"further_heap", further_heap},
        {"stack", stack},
        {"library", library},
        {"emptied_file", emptied_file},
        {"shared_memory", shared_memory},
        {"advice_through_a_pidfd", advice_through_a_pidfd},
        {"calls_that_fail", calls_that_fail},
        {"other_ways_to_free", other_ways_to_free},
        {"realloc_for_a_shim", realloc_for_a_shim},
        {"any_allocator", any_allocator},
        {"main_arena_shrinks", main_arena_shrinks},
        {"thread_arena_shrinks", thread_arena_shrinks},
        {"c11_stack", c11_stack},
        {"many_regions", many_regions},
        {"blocked_signals", blocked_signals},
    };

    page = (size_t)getpagesize();
    for (size_t i = 0; argc == 2 && i < UTIL_COUNT(cases); i++)
        if (!strcmp(argv[1], cases[i].name)) {
            rig_open(NULL);
            cases[i].run();
            rig_close();
            puts("passed");
            return 0;
        }
    return 2;
}
