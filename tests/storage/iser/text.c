/* URLs, keys, CHAP and digests, against values from the specifications and from Python's hashlib.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#include "storage/iser/url.h"

static void urls_are_read_as_libiscsi_writes_them(void **state)
{
    static const struct {
        const char *text, *shown, *user, *secret, *target_secret;
    } cases[] = {
        {"iser://h:1/iqn.a:b/7", "iser://h:1/iqn.a:b/7", "", "", ""},
        {" ISER://h/iqn.a%3Ab/0/\r\n", "iser://h/iqn.a:b/0", "", "", ""},
        {"iscsi://[fd00::1]:3260/iqn.a/16383?iser", "iser://[fd00::1]:3260/iqn.a/16383", "", "",
         ""},
        {"iscsi://me%p@s:s/?@h/iqn.a/0", "iscsi://h/iqn.a/0", "me", "p@s:s/?", ""},
        {"iscsi://me:pass@h", "iscsi://h", "me", "pass", ""},
        {"iser://a%b@h/iqn.a/0?target_user=t&target_password=x@y", "iser://h/iqn.a/0", "a", "b",
         "x@y"},
        {"10.0.0.1:3260,1", "10.0.0.1:3260", "", "", ""},
        {"fd00::1", "[fd00::1]", "", "", ""},
    };
    struct iser_url url;

    for (size_t i = 0; i < UTIL_COUNT(cases); i++) {
        assert_null(iser_url_parse(&url, cases[i].text));
        assert_string_equal(iser_url_text(&url).text, cases[i].shown);
        assert_string_equal(url.credentials.initiator.user, cases[i].user);
        assert_string_equal(url.credentials.initiator.secret, cases[i].secret);
        assert_string_equal(url.credentials.target.secret, cases[i].target_secret);
    }
}

static void bad_urls_are_refused(void **state)
{
    static const char *const cases[] = {"",
                                        "http://h/iqn.a/0",
                                        "iser:///iqn.a/0",
                                        "iser://h/iqn.a/x",
                                        "iser://h/iqn.a/-1",
                                        "iser://h/iqn.a/16384",
                                        "iser://h//0",
                                        "iser://h:65536/iqn.a/0",
                                        "iser://[fd00::1/iqn.a/0",
                                        "iser://h/iqn.a/0/1",
                                        "iser://h/iqn.a%00b/0",
                                        "iser://h/iqn.a/0?what=1"};
    struct iser_url url;

    for (size_t i = 0; i < UTIL_COUNT(cases); i++)
        assert_non_null(iser_url_parse(&url, cases[i]));
}

static void offers_get_the_answers_of_their_rules(void **state)
{
    static const struct {
        bool rdma;
        struct iser_pair offer;
        const char *answer;
    } cases[] = {
        {false, {"MaxBurstLength", "0x1000"}, "MaxBurstLength=4096"},
        {false, {"MaxBurstLength", "511"}, "MaxBurstLength=Reject"},
        {false, {"DefaultTime2Wait", "5"}, "DefaultTime2Wait=5"},
        {false, {"ErrorRecoveryLevel", "2"}, "ErrorRecoveryLevel=0"},
        {false, {"InitialR2T", "Yes"}, "InitialR2T=Yes"},
        {false, {"DataPDUInOrder", "No"}, "DataPDUInOrder=Yes"},
        {false, {"ImmediateData", "maybe"}, "ImmediateData=Reject"},
        {false, {"HeaderDigest", "MD5,CRC32C,None"}, "HeaderDigest=CRC32C"},
        {false, {"DataDigest", "MD5"}, "DataDigest=Reject"},
        {false, {"RDMAExtensions", "Yes"}, "RDMAExtensions=No"},
        {false, {"X-com.example", "1"}, "X-com.example=NotUnderstood"},
        {false, {"MaxRecvDataSegmentLength", "512"}, ""},
        {true, {"RDMAExtensions", "Yes"}, "RDMAExtensions=Yes"},
        {true, {"HeaderDigest", "CRC32C,None"}, "HeaderDigest=None"},
    };
    struct iser_keys keys;

    for (size_t i = 0; i < UTIL_COUNT(cases); i++) {
        struct iser_text out = {0};

        iser_keys_init(&keys, cases[i].rdma);
        assert_true(iser_keys_take(&keys, &cases[i].offer, &out));
        assert_string_equal(out.bytes, cases[i].answer);
    }
}

/* hashlib.new(NAME, b"\x07" + b"correct horse" + b"\x01\x23\x45").hexdigest() */
static void chap_responses_match_hashlib(void **state)
{
    static const char *const expected[][2] = {
        {"5", "8892556ffc6bc0fb3f1c523ede7ca044"},
        {"6", "fe25828ee06b506be38012fde1371e149bd7609b"},
        {"9,7,5", "b120e0bd4887d1d6c6062c3b3023029531371175faa13cfe1014015eec966b1c"},
        {"8", "21eb7e95f00d31585a352f3aad8193849ec576ab9ff714542f6048364587ca8b"},
    };
    static const char *const spellings[] = {"0x012345", "0X12345", "0bASNF"};
    const struct iser_identity self = {"me", "correct horse"};

    for (size_t i = 0; i < UTIL_COUNT(expected) * UTIL_COUNT(spellings); i++) {
        char text[64];
        int length = snprintf(text, sizeof(text), "CHAP_I=7%cCHAP_C=%s", 0, spellings[i % 3]);
        struct iser_text out = {0};
        struct iser_chap chap = {0};

        assert_non_null(iser_chap_choose(&chap, expected[i / 3][0]));
        assert_true(iser_chap_respond(&chap, &self, &(struct iser_pairs){text, length}, &out));
        assert_string_equal(out.bytes + sizeof("CHAP_N=me") + strlen("CHAP_R=0x"),
                            expected[i / 3][1]);
    }
}

static void a_challenge_that_comes_back_is_not_answered(void **state)
{
    const struct iser_identity self = {"me", "secret"};
    struct iser_text ours = {0}, out = {0};
    struct iser_chap chap;

    iser_chap_choose(&chap, "5");
    iser_chap_challenge(&chap, &ours);
    assert_false(
        iser_chap_respond(&chap, &self, &(struct iser_pairs){ours.bytes, ours.length}, &out));
}

/* RFC 7143, appendix A.4 */
static void digests_match_the_rfc(void **state)
{
    uint8_t bytes[32] = {0}, trailer[8];

    assert_int_equal(iser_pdu_trailer(trailer, bytes, sizeof(bytes), true), 4);
    assert_memory_equal(trailer, "\xaa\x36\x91\x8a", 4);
    assert_int_equal(iser_pdu_trailer(trailer, bytes, 29, true), 7);
    assert_memory_equal(trailer, "\0\0\0\xaa\x36\x91\x8a", 7);
    memset(bytes, 0xff, sizeof(bytes));
    iser_pdu_trailer(trailer, bytes, sizeof(bytes), true);
    assert_memory_equal(trailer, "\x43\xab\xa8\x62", 4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(urls_are_read_as_libiscsi_writes_them),
        cmocka_unit_test(bad_urls_are_refused),
        cmocka_unit_test(offers_get_the_answers_of_their_rules),
        cmocka_unit_test(chap_responses_match_hashlib),
        cmocka_unit_test(a_challenge_that_comes_back_is_not_answered),
        cmocka_unit_test(digests_match_the_rfc),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
