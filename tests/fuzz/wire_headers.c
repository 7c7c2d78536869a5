/* uses: wire */
/* Every bare header: what parses must build, and then parse and build to the same bytes. */
#include <stdlib.h>
#include <string.h>
#include <verbena/wire.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define ROUND_TRIP(type, parse, build)                                              \
    do {                                                                            \
        uint8_t first[VERBENA_MPA_FRAME_MAX], second[VERBENA_MPA_FRAME_MAX];        \
        struct type header;                                                         \
        if (parse(&header, data, size) != VERBENA_OK)                               \
            break;                                                                  \
        size_t length = build(first, &header);                                      \
        if (!length || parse(&header, first, length) != VERBENA_OK ||               \
            build(second, &header) != length || memcmp(first, second, length) != 0) \
            abort();                                                                \
    } while (0)

static int parse_ddp(struct verbena_ddp *segment, const void *bytes, size_t count)
{
    int status = verbena_ddp_parse(segment, bytes, count, count);

    verbena_terminate_name(segment->terminate.error);
    return status || verbena_ddp_check(segment);
}

static void check_ib(const uint8_t *data, size_t size)
{
    uint8_t built[VERBENA_IB_HEADERS_MAX];
    struct verbena_ib packet;

    verbena_ib_parse_cut(&packet, data, size, size + 100);
    if (!verbena_ib_parse(&packet, data, size) &&
        verbena_ib_build(built, &packet) != (size_t)(packet.payload - data))
        abort();
}

static void check_markers(const uint8_t *data, size_t size)
{
    static uint8_t marked[VERBENA_FPDU_MARKED_MAX], scratch[VERBENA_FPDU_MAX];
    uint32_t position = size ? data[size - 1] * 4U : 0;
    struct verbena_fpdu plain, again;

    verbena_fpdu_parse_marked(&again, data, size, true, position, scratch);
    if (verbena_fpdu_parse(&plain, data, size, true))
        return;

    size_t length = verbena_fpdu_mark(marked, data, plain.size, position, true);

    if (verbena_fpdu_parse_marked(&again, marked, length, true, position, scratch) ||
        again.size != length || again.check != VERBENA_CHECK_GOOD ||
        memcmp(again.ulpdu, plain.ulpdu, plain.ulpdu_length) != 0)
        abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    check_ib(data, size);
    check_markers(data, size);
    ROUND_TRIP(verbena_mad, verbena_mad_parse, verbena_mad_build);
    ROUND_TRIP(verbena_cm, verbena_cm_parse, verbena_cm_build);
    ROUND_TRIP(verbena_cm_ip, verbena_cm_ip_parse, verbena_cm_ip_build);
    ROUND_TRIP(verbena_mpa, verbena_mpa_parse, verbena_mpa_build);
    ROUND_TRIP(verbena_ddp, parse_ddp, verbena_ddp_build);
    ROUND_TRIP(verbena_iser_header, verbena_iser_header_parse, verbena_iser_header_build);
    return 0;
}
