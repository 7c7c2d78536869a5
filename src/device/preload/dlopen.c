/* A program that loads libibverbs at run time gets our handle instead. */
#include <dlfcn.h>
#include <string.h>

#include "device/preload/preload.h"

typedef void *opener(const char *name, int flags);

opener *preload_choose_opener(const char *name) __attribute__((used));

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

/*
 * glibc takes the RUNPATH, $ORIGIN and namespace from dlopen's return address. So the wrapper has
 * to jump, not call, and C cannot promise that.
 */
#if defined(__x86_64__)
__asm__(".pushsection .text\n"
        ".globl dlopen\n"
        ".type dlopen, @function\n"
        "dlopen:\n"
        "    .cfi_startproc\n"
        "    endbr64\n"
        "    sub $24, %rsp\n"
        "    .cfi_adjust_cfa_offset 24\n"
        "    mov %rdi, (%rsp)\n"
        "    mov %rsi, 8(%rsp)\n"
        "    call preload_choose_opener\n"
        "    mov (%rsp), %rdi\n"
        "    mov 8(%rsp), %rsi\n"
        "    add $24, %rsp\n"
        "    .cfi_adjust_cfa_offset -24\n"
        "    jmp *%rax\n"
        "    .cfi_endproc\n"
        ".size dlopen, . - dlopen\n"
        ".popsection\n");
#elif defined(__aarch64__)
__asm__(".pushsection .text\n"
        ".balign 4\n"
        ".globl dlopen\n"
        ".type dlopen, %function\n"
        "dlopen:\n"
        "    .cfi_startproc\n"
        "    hint 34\n" /* bti c */
        "    stp x29, x30, [sp, -32]!\n"
        "    .cfi_def_cfa_offset 32\n"
        "    .cfi_offset 29, -32\n"
        "    .cfi_offset 30, -24\n"
        "    mov x29, sp\n"
        "    stp x0, x1, [sp, 16]\n"
        "    bl preload_choose_opener\n"
        "    mov x16, x0\n"
        "    ldp x0, x1, [sp, 16]\n"
        "    ldp x29, x30, [sp], 32\n"
        "    .cfi_restore 29\n"
        "    .cfi_restore 30\n"
        "    .cfi_def_cfa_offset 0\n"
        "    br x16\n"
        "    .cfi_endproc\n"
        ".size dlopen, . - dlopen\n"
        ".popsection\n");
#else
#error "the dlopen wrapper needs a tail jump for this architecture"
#endif
