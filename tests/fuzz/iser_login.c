/* uses: iser */
/* Login PDUs for either end; and the same bytes as a URL. The first byte sets the scene. */
#undef NDEBUG
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "storage/iser/login.h"
#include "storage/iser/url.h"

enum {
    RDMA = 1,
    AS_TARGET = 2,
    WITH_CHAP = 4,
    MUTUAL = 8,
    DISCOVERY = 16
};

static void parse_as_url(const uint8_t *data, size_t size)
{
    char *text = strndup((const char *)data, size);
    struct iser_url url;

    if (!iser_url_parse(&url, text))
        assert(*url.portal);
    free(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct iser_credentials credentials = {0};
    enum iser_login_step step = ISER_LOGIN_GOES_ON;
    struct iser_login login = {0};
    struct iser_login_pdu out;

    if (!size)
        return 0;
    parse_as_url(data + 1, size - 1);
    if (data[0] & WITH_CHAP)
        credentials.initiator = (struct iser_identity){"me", "secret"};
    if (data[0] & WITH_CHAP && data[0] & MUTUAL)
        credentials.target = (struct iser_identity){"it", "another"};
    iser_login_init(&login, data[0] & RDMA);
    login.credentials = &credentials;
    login.target_name = "iqn.2026-01.com.example:disk";
    if (!(data[0] & AS_TARGET)) {
        login.discovery = data[0] & DISCOVERY;
        iser_login_ask(&login, NULL, &out);
    }
    for (size_t at = 1; step == ISER_LOGIN_GOES_ON;) {
        struct iser_pdu pdu;
        const char *fault;
        long taken =
            iser_pdu_from_stream(&pdu, data + at, size - at, (struct iser_digests){0}, &fault);

        if (taken <= 0)
            break;
        at += (size_t)taken;
        step = (data[0] & AS_TARGET ? iser_login_answer : iser_login_ask)(&login, &pdu, &out);
        assert(out.text.length <= sizeof(out.text.bytes));
    }
    /* No input can know the answer to a random challenge. */
    if (step == ISER_LOGIN_DONE && !login.discovery)
        assert(!*(data[0] & AS_TARGET ? credentials.initiator.secret : credentials.target.secret));
    iser_pairs_clear(&login.pairs);
    return 0;
}
