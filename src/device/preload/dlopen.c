/* A program that loads libibverbs at run time gets our handle, and dlsym finds our wrappers. */
#include <dlfcn.h>
#include <string.h>

#include "device/preload/watch.h"

typedef void *opener(const char *name, int flags);
typedef void *finder(void *handle, const char *name);

opener *preload_choose_opener(const char *name) __attribute__((used));
finder *preload_choose_finder(void *handle) __attribute__((used));

bool preload_code_is_in(const void *code, const char *prefix)
{
    Dl_info object;

    return dladdr(code, &object) && !strncmp(basename(object.dli_fname), prefix, strlen(prefix));
}

/* libibverbs.so..., or a copy that a wheel bundles as libibverbs-HASH.so... */
static bool names_libibverbs(const char *name)
{
    const char *slash = strrchr(name, '/'), *rest = slash ? slash + 1 : name;

    if (strncmp(rest, "libibverbs", strlen("libibverbs")) != 0)
        return false;
    rest += strlen("libibverbs");
    while (*rest == '-')
        rest += 1 + strspn(rest + 1, "0123456789abcdef");
    return !strncmp(rest, ".so", 3) && (!rest[3] || rest[3] == '.');
}

static void *open_ourselves(const char *name, int flags)
{
    static const char inside = 0;
    opener *real = PRELOAD_NEXT(dlopen);
    Dl_info self;

    /* Loading by path is also how programs make a library known to others that need it. */
    if (strchr(name, '/') && !real(name, flags))
        return NULL;
    dladdr(&inside, &self);
    return real(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
}

opener *preload_choose_opener(const char *name)
{
    return name && names_libibverbs(name) ? open_ourselves : PRELOAD_NEXT(dlopen);
}

/* Through a library's handle, a program would find libc's munmap or free, and so bypass ours. */
static void *find_wrapper(void *handle, const char *name)
{
    void *symbol = preload_watch.next_dlsym(handle, name);
    Dl_info self, holder;

    if (!symbol || !preload_is_next(name, symbol) || !dladdr(&preload_watch, &self))
        return symbol;
    void *ourselves = PRELOAD_NEXT(dlopen)(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    void *wrapper = ourselves ? preload_watch.next_dlsym(ourselves, name) : NULL;
    dlerror();
    return wrapper && dladdr(wrapper, &holder) && holder.dli_fbase == self.dli_fbase ? wrapper
                                                                                     : symbol;
}

/* A sanitizer comes here while it starts, when the functions that it replaces do not work yet. */
finder *preload_choose_finder(void *handle)
{
    if (!preload_watch.next_dlsym)
        preload_watch.next_dlsym = (finder *)dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
    return handle == RTLD_NEXT || handle == RTLD_DEFAULT ? preload_watch.next_dlsym : find_wrapper;
}

/*
 * glibc takes the RUNPATH, $ORIGIN, the namespace and the meaning of RTLD_NEXT from the return
 * address. So a wrapper has to jump, not call, and C cannot promise that. It jumps to the function
 * that `choose` returns for its two arguments.
 */
#if defined(__x86_64__)
#define JUMPING_WRAPPER(name, choose)                  \
    __asm__(".pushsection .text\n"                     \
            ".globl " #name "\n"                       \
            ".type " #name ", @function\n" #name ":\n" \
            "    .cfi_startproc\n"                     \
            "    endbr64\n"                            \
            "    sub $24, %rsp\n"                      \
            "    .cfi_adjust_cfa_offset 24\n"          \
            "    mov %rdi, (%rsp)\n"                   \
            "    mov %rsi, 8(%rsp)\n"                  \
            "    call " #choose "\n"                   \
            "    mov (%rsp), %rdi\n"                   \
            "    mov 8(%rsp), %rsi\n"                  \
            "    add $24, %rsp\n"                      \
            "    .cfi_adjust_cfa_offset -24\n"         \
            "    jmp *%rax\n"                          \
            "    .cfi_endproc\n"                       \
            ".size " #name ", . - " #name "\n"         \
            ".popsection\n")
#elif defined(__aarch64__)
#define JUMPING_WRAPPER(name, choose)                  \
    __asm__(".pushsection .text\n"                     \
            ".balign 4\n"                              \
            ".globl " #name "\n"                       \
            ".type " #name ", %function\n" #name ":\n" \
            "    .cfi_startproc\n"                     \
            "    hint 34\n" /* bti c */                \
            "    stp x29, x30, [sp, -32]!\n"           \
            "    .cfi_def_cfa_offset 32\n"             \
            "    .cfi_offset 29, -32\n"                \
            "    .cfi_offset 30, -24\n"                \
            "    mov x29, sp\n"                        \
            "    stp x0, x1, [sp, 16]\n"               \
            "    bl " #choose "\n"                     \
            "    mov x16, x0\n"                        \
            "    ldp x0, x1, [sp, 16]\n"               \
            "    ldp x29, x30, [sp], 32\n"             \
            "    .cfi_restore 29\n"                    \
            "    .cfi_restore 30\n"                    \
            "    .cfi_def_cfa_offset 0\n"              \
            "    br x16\n"                             \
            "    .cfi_endproc\n"                       \
            ".size " #name ", . - " #name "\n"         \
            ".popsection\n")
#else
#error "the wrappers need a tail jump for this architecture"
#endif

JUMPING_WRAPPER(dlopen, preload_choose_opener);
JUMPING_WRAPPER(dlsym, preload_choose_finder);
