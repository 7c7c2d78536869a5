#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <string.h>

#include "common/util/random.h"
#include "watch/findings/reader.h"
#include "watch/findings/writer.h"

static uint64_t area[1024];
static struct findings_entry entry;

static bool write_finding(struct findings_writer *writer, enum findings_priority priority)
{
    struct findings_module_record *module =
        findings_begin(writer, priority, FINDINGS_MODULE, sizeof(*module) + 8);
    if (!module)
        return false;
    memcpy(module->path, "/lib.so", 8);
    uint32_t id = findings_commit(writer, &module->record);

    struct findings_stack_record *stack =
        findings_begin(writer, priority, FINDINGS_STACK, sizeof(*stack) + sizeof(stack->frames[0]));
    if (!stack)
        return false;
    stack->frames[0] = (struct findings_frame_record){0x1234, id};
    id = findings_commit(writer, &stack->record);

    struct findings_finding_record *finding =
        findings_begin(writer, priority, FINDINGS_FINDING, sizeof(*finding) + 5);
    if (!finding)
        return false;
    finding->count = 7;
    finding->rule = RULE_LEAK;
    finding->stacks[0].stack = id;
    memcpy(finding->stacks[0].what, "posted", 7);
    memcpy(finding->text, "text", 5);
    return findings_commit(writer, &finding->record);
}

static struct findings_writer fresh(void)
{
    return (struct findings_writer){memset(area, 0, sizeof(area)), sizeof(area)};
}

static void a_finding_is_read_with_its_stack_and_module(void **unused)
{
    struct findings_writer writer = fresh();
    struct findings_reader reader = {.area = area, .size = sizeof(area)};
    static struct findings_module module;

    assert_false(findings_next(&reader, &entry));
    write_finding(&writer, FINDINGS_FOR_ERROR);
    assert_true(findings_next(&reader, &entry));
    assert_int_equal(entry.rule, RULE_LEAK);
    assert_string_equal(entry.text, "text");
    assert_int_equal(findings_count(&reader, entry.id), 7);
    assert_int_equal(entry.stack_count, 1);
    assert_int_equal(entry.stacks[0].frames[0].offset, 0x1234);
    assert_true(findings_module(&reader, entry.stacks[0].frames[0].module, &module));
    assert_string_equal(module.path, "/lib.so");
    assert_false(findings_next(&reader, &entry) || reader.damaged);
}

static void notes_leave_room_for_warnings_and_those_for_errors(void **unused)
{
    struct findings_writer writer = fresh();

    for (int priority = FINDINGS_FOR_NOTE; priority >= FINDINGS_FOR_ERROR; priority--) {
        assert_true(write_finding(&writer, priority));
        while (write_finding(&writer, priority))
            ;
    }
    assert_true(sizeof(*writer.area) + writer.area->used <= sizeof(area));
}

static void a_damaged_area_gives_only_entries_within_bounds(void **unused)
{
    static struct findings_module module;
    uint64_t seed = 5;
    unsigned damaged = 0;

    for (int round = 0; round < 3000; round++) {
        struct findings_writer writer = fresh();
        struct findings_reader reader = {.area = area, .size = sizeof(area)};

        while (write_finding(&writer, FINDINGS_FOR_ERROR))
            ;
        for (int i = 0; i < 40; i++)
            ((uint8_t *)area)[util_seeded(&seed) % sizeof(area)] = (uint8_t)util_seeded(&seed);
        while (findings_next(&reader, &entry)) {
            assert_true(entry.rule < RULE_COUNT && entry.severity <= RULE_WARNING);
            assert_true(entry.stacks[0].depth <= FINDINGS_MAX_FRAMES);
            findings_count(&reader, entry.id);
            if (findings_module(&reader, entry.stacks[0].frames[0].module, &module))
                assert_true(module.build_id_size <= FINDINGS_MAX_BUILD_ID);
        }
        damaged += reader.damaged;
    }
    assert_true(damaged > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_finding_is_read_with_its_stack_and_module),
        cmocka_unit_test(notes_leave_room_for_warnings_and_those_for_errors),
        cmocka_unit_test(a_damaged_area_gives_only_entries_within_bounds),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
