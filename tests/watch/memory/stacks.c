/* Mistakes whose stacks are hard to take, to tell apart or to keep. */
#include <alloca.h>
#include <dlfcn.h>
#include <limits.h>
#include <signal.h>
#include <sys/wait.h>
#include <ucontext.h>

#include "watch/rules/buffers.h"

#define APART __attribute__((noinline))

static APART void offend(void *argument)
{
    struct end *end = argument;

    post(end, IBV_WR_RDMA_WRITE, bytes(end->mr, 0, 64), SIGNALED);
    end->buffer[0]++;
    next_success(end);
}

/* Their frames are of one size, so the stack pointer is the same below each. */
static APART void by_one(struct end *end)
{
    offend(end);
    end->buffer[100] = 1;
}

static APART void by_another(struct end *end)
{
    offend(end);
    end->buffer[100] = 2;
}

static APART void by_alloca(struct end *end, size_t size)
{
    volatile char *room = alloca(size);

    room[0] = 0;
    offend(end);
}

LEGAL(three_ways, "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    for (size_t i = 0; i < 300; i++) {
        by_one(&pair.a);
        if (i % 3 == 0)
            by_another(&pair.a);
        by_alloca(&pair.a, 16 + i % 7 * 16);
    }
    close_pair(&pair);
}

LEGAL(plugins, "")
{
    const char *volatile names[] = {"libmemory_first.so", "libmemory_other.so"};
    struct pair pair = {0};

    connect_pair(&pair);
    for (volatile size_t i = 0; i < 4; i++) {
        void *library = dlopen(names[i % 2], RTLD_NOW);

        if (!library)
            errx(1, "%s", dlerror());
        ((void (*)(void (*)(void *), void *))dlsym(library, "call_back"))(offend, &pair.a);
        dlclose(library);
    }
    close_pair(&pair);
}

static void *on_a_small_stack(void *end)
{
    offend(end);
    return NULL;
}

LEGAL(small_stack, "")
{
    struct pair pair = {0};
    pthread_attr_t attributes;
    pthread_t thread;

    connect_pair(&pair);
    pthread_attr_init(&attributes);
    check_verb(pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN), "the stack's size");
    check_verb(pthread_create(&thread, &attributes, on_a_small_stack, &pair.a), "pthread_create");
    pthread_join(thread, NULL);
    close_pair(&pair);
}

static struct pair shared;

static void in_a_coroutine(void)
{
    offend(&shared.a);
}

LEGAL(coroutine, "")
{
    ucontext_t here, there;

    connect_pair(&shared);
    getcontext(&there);
    there.uc_stack = (stack_t){.ss_sp = map_at(NULL, PAGE), .ss_size = PAGE};
    there.uc_link = &here;
    makecontext(&there, in_a_coroutine, 0);
    swapcontext(&here, &there);
    close_pair(&shared);
}

LEGAL(killed, "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    post_receive(&pair.a, bytes(pair.a.mr, 0, 64));
    free(pair.a.buffer);
    raise(SIGKILL);
}

LEGAL(parent_and_child, "")
{
    pid_t child = 1;

    for (volatile int i = 0; i < 2; i++) {
        struct pair pair = {0};

        connect_pair(&pair);
        offend(&pair.a);
        close_pair(&pair);
        if (!i && (child = fork()))
            break;
    }
    if (child)
        check(waitpid(child, NULL, 0) == child, "waitpid");
}

static long resident_pages(void)
{
    FILE *file = fopen("/proc/self/statm", "r");
    char line[128];

    check(file && fgets(line, sizeof(line), file), "statm");
    fclose(file);
    return strtol(strchr(line, ' '), NULL, 10);
}

/* Prints how many KiB it grew by after the first tenth of $REQUESTS. */
LEGAL(stream, "")
{
    const long requests = strtol(getenv("REQUESTS") ?: "0", NULL, 10);
    struct pair pair = {0};
    long early = 0;

    connect_pair(&pair);
    for (long i = 1; i <= requests; i++) {
        struct ibv_sge sge = bytes(pair.a.mr, i % 12007, 1 + i % 509);

        post(&pair.a, IBV_WR_RDMA_WRITE, sge, i % 16 ? 0 : SIGNALED);
        if (i % 16)
            continue;
        next_success(&pair.a);
        if (i % 1024 == 0)
            offend(&pair.a);
        if (!early && i > requests / 10)
            early = resident_pages();
    }
    printf("%ld\n", (resident_pages() - early) * getpagesize() / 1024);
    close_pair(&pair);
}
