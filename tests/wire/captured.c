/* The parsers and builders against bytes that the kernel sent, and the RFCs' own examples. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>
#include <pcap/pcap.h>
#include <verbena/wire.h>

#define CAPTURE(name) TESTS_DIR "/captures/" name ".pcap"

typedef void visitor(const uint8_t *bytes, size_t length, const struct verbena_frame *frame,
                     const struct verbena_packet *packet);

static unsigned each_packet(const char *path, visitor *visit)
{
    char error[PCAP_ERRBUF_SIZE];
    pcap_t *pcap = pcap_open_offline(path, error);
    struct pcap_pkthdr *header;
    const uint8_t *bytes;
    unsigned count = 0;

    assert_non_null(pcap);
    while (pcap_next_ex(pcap, &header, &bytes) == 1) {
        struct verbena_frame frame;
        struct verbena_packet packet;

        assert_int_equal(verbena_frame_parse(&frame, 1, bytes, header->caplen, header->len), 0);
        for (; verbena_frame_next(&frame, &packet); count++)
            visit(bytes, header->caplen, &frame, &packet);
    }
    pcap_close(pcap);
    return count;
}

static void each_of_all_operations(visitor *visit)
{
    assert_int_equal(each_packet(CAPTURE("roce4-rc-all-ops"), visit), 53);
    assert_int_equal(each_packet(CAPTURE("roce6-rc-all-ops"), visit), 53);
    assert_int_equal(each_packet(CAPTURE("roce4-udaddy"), visit), 10);
    assert_int_equal(each_packet(CAPTURE("roce4-cm-reject-consumer"), visit), 2);
}

static void rebuild(const uint8_t *bytes, size_t length, const struct verbena_frame *frame,
                    const struct verbena_packet *packet)
{
    const struct verbena_ib *ib = &packet->ib;
    uint8_t built[2048];
    size_t size = verbena_ib_build(built, ib);
    struct verbena_cm cm;

    (void)bytes, (void)length;
    if (ib->dest_qp == VERBENA_GSI_QP) {
        assert_int_equal(verbena_cm_parse(&cm, ib->payload, ib->payload_length), 0);
        assert_int_equal(verbena_cm_build(built + size, &cm), VERBENA_MAD_SIZE);
    } else {
        memcpy(built + size, ib->payload, ib->payload_length);
    }

    uint32_t icrc = verbena_icrc_begin(&frame->route, frame->ip_id, packet->length, built, size);

    icrc = verbena_icrc_extend(icrc, built + size, ib->payload_length);
    size += ib->payload_length;
    size += verbena_icrc_finish(built + size, icrc, verbena_ib_pad(ib->payload_length));
    assert_int_equal(size, packet->length);
    assert_memory_equal(built, packet->bytes, size);
}

static void the_kernels_packets_are_rebuilt_byte_for_byte(void **state)
{
    (void)state;
    each_of_all_operations(rebuild);
}

static void solve(const uint8_t *bytes, size_t length, const struct verbena_frame *frame,
                  const struct verbena_packet *packet)
{
    static struct verbena_icrc_solver solver;
    struct verbena_route route = frame->route;
    uint32_t size = packet->length,
             icrc = verbena_icrc_begin(&route, 77, size, packet->bytes, size - 4);

    (void)bytes, (void)length;
    if (frame->layers & VERBENA_LAYER_IPV4)
        assert_int_equal(verbena_icrc_solve_id(&solver, size, 77, icrc, packet->ib.icrc),
                         frame->ip_id);
    route.source_port = 4791;
    icrc = verbena_icrc_begin(&route, frame->ip_id, size, packet->bytes, size - 4);
    assert_int_equal(verbena_icrc_solve_port(&solver, size, 4791, icrc, packet->ib.icrc),
                     frame->route.source_port);
}

static void the_ipv4_id_and_the_port_follow_from_the_icrc(void **state)
{
    (void)state;
    each_of_all_operations(solve);
}

static void cut_everywhere(const uint8_t *bytes, size_t length, const struct verbena_frame *whole,
                           const struct verbena_packet *original)
{
    size_t outer = (size_t)(whole->payload - bytes),
           headers = (size_t)(original->ib.payload - bytes);

    for (size_t kept = 1; kept < length; kept += kept < 160 ? 1 : 97) {
        uint8_t *copy = memcpy(malloc(kept), bytes, kept);
        struct verbena_frame frame;
        struct verbena_packet packet;

        assert_int_equal(verbena_frame_parse(&frame, 1, copy, kept, length),
                         kept < outer ? VERBENA_CUT : 0);
        assert_int_equal(verbena_frame_next(&frame, &packet), kept >= outer);
        if (kept >= outer) {
            assert_int_equal(packet.status, VERBENA_CUT);
            assert_int_equal(packet.icrc, VERBENA_CHECK_UNKNOWN);
            assert_int_equal(packet.captured, kept - outer);
            assert_int_equal(packet.ib.psn,
                             kept >= outer + VERBENA_BTH_SIZE ? original->ib.psn : 0);
            assert_int_equal(packet.ib.headers == original->ib.headers, kept >= headers);
        }
        free(copy);
    }
}

static void a_cut_packet_yields_what_is_there(void **state)
{
    (void)state;
    each_of_all_operations(cut_everywhere);
}

/* RFC 5044, figures 5 and 6. */
static void marked_fpdus_match_the_rfc(void **state)
{
    static const uint8_t crcs[2][4] = {{0x52, 0x23, 0x99, 0x83}, {0x84, 0x92, 0x58, 0x98}};
    static const uint32_t positions[] = {0, 0x1ec};

    (void)state;
    for (uint32_t i = 0; i < 2; i++) {
        struct verbena_ddp send = {
            .opcode = VERBENA_RDMAP_SEND, .last = true, .msn = i + 1, .payload_length = 24};
        uint8_t plain[64] = {0}, marked[64];
        size_t size = verbena_fpdu_begin(plain, &send) + 24;

        size += verbena_fpdu_finish(plain + size, size, NULL);
        assert_int_equal(verbena_fpdu_mark(marked, plain, size, positions[i], true), 52);
        assert_memory_equal(marked + 48, crcs[i], 4);
        assert_int_equal(marked[i ? 0x17 : 3], i ? 0x14 : 0);
    }
}

static void timer_and_credit_codes_have_their_values(void **state)
{
    (void)state;
    assert_int_equal(verbena_rnr_timer_us(0), 655360);
    assert_int_equal(verbena_rnr_timer_us(1), 10);
    assert_int_equal(verbena_rnr_timer_us(12), 640);
    assert_int_equal(verbena_rnr_timer_us(31), 491520);
    assert_int_equal(verbena_credits(5), 6);
    assert_int_equal(verbena_credits(30), 32768);
    assert_int_equal(verbena_credits(31), -1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_kernels_packets_are_rebuilt_byte_for_byte),
        cmocka_unit_test(the_ipv4_id_and_the_port_follow_from_the_icrc),
        cmocka_unit_test(a_cut_packet_yields_what_is_there),
        cmocka_unit_test(marked_fpdus_match_the_rfc),
        cmocka_unit_test(timer_and_credit_codes_have_their_values),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
