/*
 * Copies to and from the program's memory. Registration pins nothing, so the memory may be gone;
 * a handler for SIGSEGV and SIGBUS turns that into an error, and passes on every other fault.
 */
#include <pthread.h>
#include <setjmp.h>
#include <unistd.h>

#include "common/util/sys.h"
#include "device/verbs/internal.h"
#include "device/verbs/notice.h"

/* glibc's own entry, which our exported sigaction does not replace. */
extern int __sigaction(int signal, const struct sigaction *action, struct sigaction *old);

/* The compiler's own jump costs a third of libc's. Sanitizers can follow only libc's. */
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__) && \
    !defined(__SANITIZE_THREAD__)
typedef void *jump[5];
#define SET_JUMP(place) __builtin_setjmp(place)
#define JUMP(place) __builtin_longjmp(place, 1)
#define COPIES_WORDS
#else
typedef sigjmp_buf jump;
#define SET_JUMP(place) sigsetjmp(place, 0)
#define JUMP(place) siglongjmp(place, 1)
#endif

static __thread struct {
    jump *volatile landing;
    /* The bytes that are being tried, which need be in no region. */
    const void *volatile probed;
    volatile size_t probed_length;
    /* A fault kills a thread that blocks its signal, so the first copy unblocks the two. */
    bool unblocked;
    bool program_blocks[2]; /* those of them that the program takes for blocked */
} self __attribute__((tls_model("initial-exec")));

/* What the program has asked for, for SIGSEGV and SIGBUS. */
static struct sigaction wanted[2];
static bool installed;

static void pass_on(int signal, siginfo_t *info, void *context)
{
    struct sigaction *action = &wanted[signal == SIGBUS];
    struct sigaction chosen = *action;
    bool sent = info->si_code <= 0;

    if (!sent && self.program_blocks[signal == SIGBUS])
        chosen.sa_handler = SIG_DFL;
    if (chosen.sa_handler == SIG_IGN && sent)
        return;
    if (chosen.sa_handler == SIG_DFL || chosen.sa_handler == SIG_IGN) {
        if (!sent)
            verbs_notice_crash();
        /* A real fault happens again on return, and then leaves a core dump that points at it. */
        __sigaction(signal, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
        if (sent)
            raise(signal);
        return;
    }
    if (chosen.sa_flags & SA_RESETHAND)
        *action = (struct sigaction){.sa_handler = SIG_DFL};
    if (!(chosen.sa_flags & SA_NODEFER))
        sigaddset(&chosen.sa_mask, signal);
    pthread_sigmask(SIG_BLOCK, &chosen.sa_mask, NULL);
    if (chosen.sa_flags & SA_SIGINFO)
        chosen.sa_sigaction(signal, info, context);
    else
        chosen.sa_handler(signal);
}

/* A fault anywhere else, even in mid-copy, is a crash and must stay one. */
static bool is_in_programs_memory(const siginfo_t *info)
{
    /* The kernel names no address when it lies outside the address space, as a peer's can. */
    if (info->si_code == SI_KERNEL)
        return true;
    if (self.probed_length)
        return (uintptr_t)info->si_addr - (uintptr_t)self.probed < self.probed_length;
    return verbs_pages_cover((uintptr_t)info->si_addr);
}

#ifdef COPIES_WORDS
/*
 * Flags, counters and the results of atomics are one word. Its copy has no stack frame and so needs
 * no landing: after a fault in the first 8 bytes of its code, word_failed returns in its stead.
 */
static __attribute__((naked, noipa, no_profile_instrument_function, no_stack_protector)) bool
copy_word(void *to UTIL_UNUSED, const void *from UTIL_UNUSED)
{
    __asm__("mov (%rsi), %rax; mov %rax, (%rdi); mov $1, %eax; ret");
}

static bool word_failed(void)
{
    return false;
}
#endif

static void on_fault(int signal, siginfo_t *info, void *context)
{
#ifdef COPIES_WORDS
    greg_t *next = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];

    if (info->si_code > 0 && (uintptr_t)*next - (uintptr_t)copy_word < 8 &&
        is_in_programs_memory(info)) {
        *next = (greg_t)word_failed;
        return;
    }
#endif
    if (self.landing && info->si_code > 0 && is_in_programs_memory(info))
        JUMP(*self.landing);
    pass_on(signal, info, context);
}

static void install(void)
{
    /* SA_NODEFER, since the jump restores no signal mask; SA_ONSTACK, since Go demands it. */
    const struct sigaction action = {.sa_sigaction = on_fault,
                                     .sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK | SA_RESTART};

    __sigaction(SIGSEGV, NULL, &wanted[0]);
    __sigaction(SIGBUS, NULL, &wanted[1]);
    __atomic_store_n(&installed, true, __ATOMIC_RELEASE);
    __sigaction(SIGSEGV, &action, NULL);
    __sigaction(SIGBUS, &action, NULL);
}

void verbs_guard_install(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, install);
}

/* Returns the mask that was. It bypasses our own pthread_sigmask. */
static uint64_t change_mask(int how, bool segv, bool bus)
{
    uint64_t set = (uint64_t)segv << (SIGSEGV - 1) | (uint64_t)bus << (SIGBUS - 1), old = 0;

    util_syscall(SYS_rt_sigprocmask, how, (long)&set, (long)&old, sizeof(set), 0);
    return old;
}

static UTIL_COLD void unblock(void)
{
    uint64_t old = change_mask(SIG_UNBLOCK, true, true);

    self.program_blocks[0] = old >> (SIGSEGV - 1) & 1;
    self.program_blocks[1] = old >> (SIGBUS - 1) & 1;
    self.unblocked = true;
}

void verbs_guard_restore_mask(void)
{
    if (self.program_blocks[0] || self.program_blocks[1])
        change_mask(SIG_BLOCK, self.program_blocks[0], self.program_blocks[1]);
    self.unblocked = self.program_blocks[0] = self.program_blocks[1] = false;
}

bool verbs_guard_sigaction(int signal, const struct sigaction *action, struct sigaction *old)
{
    if ((signal != SIGSEGV && signal != SIGBUS) || !__atomic_load_n(&installed, __ATOMIC_ACQUIRE))
        return false;
    struct sigaction previous = wanted[signal == SIGBUS];

    if (action)
        wanted[signal == SIGBUS] = *action;
    if (old)
        *old = previous;
    return true;
}

/*
 * The body of a function that returns whether `statement` ran without a fault. What it calls stays
 * out of line, where no variable of its own can outlive the jump.
 */
#define GUARDED(statement)                   \
    jump here;                               \
    if (UTIL_UNLIKELY(!self.unblocked))      \
        unblock();                           \
    if (SET_JUMP(here)) {                    \
        self.landing = NULL;                 \
        return false;                        \
    }                                        \
    self.landing = &here;                    \
    __atomic_signal_fence(__ATOMIC_SEQ_CST); \
    statement;                               \
    __atomic_signal_fence(__ATOMIC_SEQ_CST); \
    self.landing = NULL;                     \
    return true

UTIL_OUT_OF_LINE bool verbs_guarded(void (*work)(void *argument), void *argument)
{
    GUARDED(work(argument));
}

/* The program may be using the byte, and may have rounded the region beyond what it allocated. */
#define UNCHECKED __attribute__((no_sanitize("address", "thread")))

static UNCHECKED void try_reading(void *byte)
{
    (void)*(volatile char *)byte;
}

static UNCHECKED void try_writing(void *byte)
{
    char seen = *(volatile char *)byte;

    __atomic_compare_exchange_n((volatile char *)byte, &seen, seen, false, __ATOMIC_RELAXED,
                                __ATOMIC_RELAXED);
}

bool verbs_guard_probe(void *byte, bool write)
{
    self.probed = byte;
    self.probed_length = 1;
    bool passed = verbs_guarded(write ? try_writing : try_reading, byte);
    self.probed_length = 0;
    return passed;
}

/*
 * Programs spin on the last word of a write, and may clear it as soon as they see it. So that word
 * is stored once, whole and last, none of which memcpy promises.
 */
static UTIL_OUT_OF_LINE void place(char *to, const char *from, size_t length)
{
    size_t tail = length >= 8 ? 8 : length >= 4 ? 4 : length >= 2 ? 2 : length;
    size_t body = length - tail;

    if (body)
        memcpy(to, from, body);
#ifndef __SANITIZE_THREAD__
    __atomic_thread_fence(__ATOMIC_RELEASE);
#endif
    if (tail == 8)
        memcpy(to + body, from + body, 8);
    else if (tail == 4)
        memcpy(to + body, from + body, 4);
    else if (tail == 2)
        memcpy(to + body, from + body, 2);
    else if (tail)
        to[body] = from[body];
}

static UTIL_OUT_OF_LINE bool place_guarded(void *to, const void *from, size_t length)
{
    GUARDED(place(to, from, length));
}

bool verbs_place(void *to, const void *from, size_t length)
{
#ifdef COPIES_WORDS
    if (length == sizeof(uint64_t) && UTIL_LIKELY(self.unblocked)) {
        bool (*copy)(void *, const void *) = copy_word;

        /* Valgrind would report a fault after a direct call at the caller's address. */
        __asm__("" : "+r"(copy));
        return copy(to, from); /* x86 keeps stores in order */
    }
#endif
    return place_guarded(to, from, length);
}

bool verbs_guard_read(void *to, const void *from, size_t length)
{
    self.probed = from;
    self.probed_length = length;
    bool passed = place_guarded(to, from, length);
    self.probed_length = 0;
    return passed;
}

static UTIL_OUT_OF_LINE void scatter(const struct verbs_iov *to, const char *from)
{
    for (uint32_t i = 0; i < to->count; from += to->iov[i++].iov_len)
        place(to->iov[i].iov_base, from, to->iov[i].iov_len);
}

UTIL_OUT_OF_LINE bool verbs_scatter_many(const struct verbs_iov *to, const void *from)
{
    GUARDED(scatter(to, from));
}

static UTIL_OUT_OF_LINE void gather(char *to, const struct verbs_iov *from)
{
    for (uint32_t i = 0; i < from->count; to += from->iov[i++].iov_len)
        memcpy(to, from->iov[i].iov_base, from->iov[i].iov_len);
}

UTIL_OUT_OF_LINE bool verbs_gather_many(void *to, const struct verbs_iov *from)
{
    GUARDED(gather(to, from));
}
