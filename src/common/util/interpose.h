/* What the preloaded libraries share: wrapping the loader's functions, and knowing of each other.
 */
#pragma once

#include <string.h>

#include "common/util/base.h"

/*
 * The watch layer defines this, so its address tells the device that a layer stands in front. It is
 * true during a call that the layer makes for itself, which is not the program's.
 */
bool verbena_layer_is_asking(void) __attribute__((weak, visibility("default")));

/* Whence the layer was called, if it is passing on a call whose caller matters; or NULL. */
const void *verbena_layer_caller(void) __attribute__((weak, visibility("default")));

/* The return address of a call that may have come through the layer. */
#define UTIL_CALLER() \
    ((verbena_layer_caller ? verbena_layer_caller() : NULL) ?: __builtin_return_address(0))

/* Whether a path names LIBRARY.so..., or a copy that a wheel bundles as LIBRARY-HASH.so... */
static inline bool util_names_library(const char *path, const char *library)
{
    const char *slash = strrchr(path, '/'), *rest = slash ? slash + 1 : path;

    if (strncmp(rest, library, strlen(library)) != 0)
        return false;
    rest += strlen(library);
    while (*rest == '-')
        rest += 1 + strspn(rest + 1, "0123456789abcdef");
    return !strncmp(rest, ".so", 3) && (!rest[3] || rest[3] == '.');
}

/*
 * glibc takes the RUNPATH, $ORIGIN, the namespace and the meaning of RTLD_NEXT from the return
 * address. So a wrapper has to jump, not call, and C cannot promise that. It jumps to the function
 * that `choose` returns for its arguments, of which there are at most three.
 */
#if defined(__x86_64__)
#define UTIL_JUMPING_WRAPPER(name, choose)             \
    __asm__(".pushsection .text\n"                     \
            ".globl " #name "\n"                       \
            ".type " #name ", @function\n" #name ":\n" \
            "    .cfi_startproc\n"                     \
            "    endbr64\n"                            \
            "    sub $24, %rsp\n"                      \
            "    .cfi_adjust_cfa_offset 24\n"          \
            "    mov %rdi, (%rsp)\n"                   \
            "    mov %rsi, 8(%rsp)\n"                  \
            "    mov %rdx, 16(%rsp)\n"                 \
            "    call " #choose "\n"                   \
            "    mov (%rsp), %rdi\n"                   \
            "    mov 8(%rsp), %rsi\n"                  \
            "    mov 16(%rsp), %rdx\n"                 \
            "    add $24, %rsp\n"                      \
            "    .cfi_adjust_cfa_offset -24\n"         \
            "    jmp *%rax\n"                          \
            "    .cfi_endproc\n"                       \
            ".size " #name ", . - " #name "\n"         \
            ".popsection\n")
#elif defined(__aarch64__)
#define UTIL_JUMPING_WRAPPER(name, choose)             \
    __asm__(".pushsection .text\n"                     \
            ".balign 4\n"                              \
            ".globl " #name "\n"                       \
            ".type " #name ", %function\n" #name ":\n" \
            "    .cfi_startproc\n"                     \
            "    hint 34\n" /* bti c */                \
            "    stp x29, x30, [sp, -48]!\n"           \
            "    .cfi_def_cfa_offset 48\n"             \
            "    .cfi_offset 29, -48\n"                \
            "    .cfi_offset 30, -40\n"                \
            "    mov x29, sp\n"                        \
            "    stp x0, x1, [sp, 16]\n"               \
            "    str x2, [sp, 32]\n"                   \
            "    bl " #choose "\n"                     \
            "    mov x16, x0\n"                        \
            "    ldp x0, x1, [sp, 16]\n"               \
            "    ldr x2, [sp, 32]\n"                   \
            "    ldp x29, x30, [sp], 48\n"             \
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
