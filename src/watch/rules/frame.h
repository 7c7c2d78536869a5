/* Shared by the files behind rule.h. */
#pragma once

#include "watch/findings/writer.h"
#include "watch/layer/lock.h"
#include "watch/rules/rule.h"

/* A record in the findings area. A child of fork has another area, and so another epoch. */
struct rules_record {
    uint32_t offset, epoch;
};

/* A file that holds code. It lasts as long as the process, even if the file is unloaded. */
struct rules_module {
    struct rules_module *next;
    uintptr_t bias;
    uint64_t name_hash;
    bool is_ours, is_libc;
    struct rules_record record;
    uint32_t build_id_size;
    uint8_t build_id[FINDINGS_MAX_BUILD_ID];
    char path[];
};

struct rules_frame {
    struct rules_module *module; /* or NULL */
    uintptr_t offset;
};

struct rules_stack {
    struct rules_stack *next;
    uint64_t hash;
    struct rules_record record;
    uint32_t depth;
    struct rules_frame frames[];
};

/* Guards the modules, the stacks and the findings. Only the lock of rules_allocate comes after it.
 */
extern WATCH_HIDDEN struct watch_lock rules_frame_lock;

/* With the lock. The module that holds the address at present, or NULL. */
struct rules_module *rules_module_at(uintptr_t address);

/* Whether two addresses lie in one loaded file. It needs no lock. */
bool rules_same_module(const void *a, const void *b);

/* Call it after code is unloaded. */
void rules_forget_call_sites(void);
