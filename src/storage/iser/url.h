/* URLs as libiscsi writes them: SCHEME://[USER[%SECRET]@]HOST[:PORT][/NAME[/LUN]][?OPTIONS] */
#pragma once

#include "storage/iser/chap.h"

enum iser_scheme {
    ISER_SCHEME_NONE,
    ISER_SCHEME_ISCSI,
    ISER_SCHEME_ISER
};

/* What the URL leaves out is empty. */
struct iser_url {
    enum iser_scheme scheme;
    char portal[ISER_SETTING_MAX + 1];
    char target[ISER_NAME_MAX + 1];
    bool has_lun;
    uint32_t lun;
    bool header_digest;
    struct iser_credentials credentials;
};

/* Returns NULL, or a phrase that says what is wrong and never quotes the text. */
const char *iser_url_parse(struct iser_url *url, const char *text);

/* Whether the text starts with any SCHEME://, as a file's name does not. */
bool iser_url_like(const char *text);

/* The URL without its secrets, for people. */
struct iser_url_text {
    char text[ISER_SETTING_MAX + ISER_NAME_MAX + 32];
};

struct iser_url_text iser_url_text(const struct iser_url *url);

/* Overwrites with '*' whatever may be a secret in the text, even if it is not a valid URL. */
void iser_url_hide_secrets(char *text);

/* Copies such a text, without those secrets, for a message. Returns `out`. */
char *iser_url_show(char *out, size_t size, const char *text);
