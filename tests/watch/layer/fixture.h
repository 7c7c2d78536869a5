/* Each unit test starts with a CQ and a QP on the mock adapter, and an empty log. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "audit.h"
#include "setup.h"
#include "watch/layer/objects.h"

static struct ibv_cq *cq;
static struct ibv_qp *qp;
static uint64_t unpaired_before;

#define LOG(text) assert_string_equal(audit_log(), text)
#define POLLED(text) (drain(cq), LOG(text))
#define UNPAIRED(count) \
    assert_int_equal(audit_watch()->unpaired_completions - unpaired_before, count)
#define SEEN(type, handle) ((struct watch_##type *)audit_find(handle))
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

static int set_up(void **state)
{
    open_adapter();
    qp = make_qp(cq = make_cq(), NULL);
    audit_log();
    unpaired_before = audit_watch()->unpaired_completions;
    return 0;
}

static int tear_down(void **state)
{
    if (qp)
        ibv_destroy_qp(qp);
    ibv_destroy_cq(cq);
    close_adapter();
    return 0;
}
