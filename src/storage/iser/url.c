#include "storage/iser/url.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/util/endpoint.h"
#include "common/util/text.h"
#include "storage/scsi/codes.h"

#define BLANKS " \t\r\n"

bool iser_url_like(const char *text)
{
    const char *start = text + strspn(text, BLANKS), *end = start;

    while (isalpha((unsigned char)*end))
        end++;
    return end > start && !strncmp(end, "://", 3);
}

/* Ends `text` at `mark`, unless that is NULL, and returns what follows. */
static char *cut(char *mark)
{
    if (!mark)
        return NULL;
    *mark = '\0';
    return mark + 1;
}

static const char *take_options(struct iser_url *url, char *options)
{
    const char *problem = NULL;

    for (char *option; !problem && (option = strsep(&options, "&"));) {
        const char *value = cut(strchr(option, '='));

        if (!strcmp(option, "iser"))
            url->scheme = ISER_SCHEME_ISER;
        else if (value && !strcmp(option, "target_user"))
            problem = iser_credentials_set(&url->credentials, VERBENA_ISER_CHAP_TARGET_USER, value);
        else if (value && !strcmp(option, "target_password"))
            problem =
                iser_credentials_set(&url->credentials, VERBENA_ISER_CHAP_TARGET_SECRET, value);
        else if (value && !strcmp(option, "header_digest") &&
                 (!strcasecmp(value, "crc32c") || !strcasecmp(value, "none")))
            url->header_digest = !strcasecmp(value, "crc32c");
        else if (*option)
            problem = "after '?' it may have target_user=, target_password=, "
                      "header_digest=crc32c and iser";
    }
    return problem;
}

static const char *take_user(struct iser_url *url, char *user)
{
    const char *secret = cut(strchr(user, strchr(user, '%') ? '%' : ':'));
    const char *problem = iser_credentials_set(&url->credentials, VERBENA_ISER_CHAP_USER, user);

    return problem ? problem
                   : iser_credentials_set(&url->credentials, VERBENA_ISER_CHAP_SECRET, secret);
}

static const char *take_name(struct iser_url *url, const char *name)
{
    for (size_t length = 0; *name; length++) {
        char c = *name++;

        if (c == '%' && isxdigit((unsigned char)name[0]) && isxdigit((unsigned char)name[1])) {
            c = (char)strtol((char[]){name[0], name[1], '\0'}, NULL, 16);
            name += 2;
        }
        if ((unsigned char)c <= ' ' || length == ISER_NAME_MAX)
            return "the target's name has at most 223 bytes, and no blanks";
        url->target[length] = c;
    }
    return NULL;
}

static const char *take_path(struct iser_url *url, char *path)
{
    char *lun = cut(strchr(path, '/'));
    const char *rest = lun ? cut(strchr(lun, '/')) : NULL;
    uint64_t number = 0;

    url->has_lun = lun && *lun;
    if ((rest && *rest) || (url->has_lun && !util_text_number(lun, SCSI_LUN_MAX, &number)))
        return "the LUN is not a number from 0 to 16383";
    url->lun = (uint32_t)number;
    return url->has_lun && !*path ? "it has a LUN but no target's name" : take_name(url, path);
}

static const char *parse(struct iser_url *url, char *text)
{
    const char *problem = NULL;

    if (iser_url_like(text)) {
        char *rest = cut(strchr(text, ':')) + 2;

        if (strcasecmp(text, "iser") != 0 && strcasecmp(text, "iscsi") != 0)
            return "it must start with iser:// or iscsi://";
        url->scheme = strcasecmp(text, "iser") ? ISER_SCHEME_ISCSI : ISER_SCHEME_ISER;
        text = rest;
    }
    /* A secret may hold anything but the start of an option that has one of its own. */
    char *options = strstr(text, "?target_");
    if (!options)
        options = strchr(strrchr(text, '@') ? strrchr(text, '@') : text, '?');
    if (options)
        problem = take_options(url, cut(options));
    char *portal = cut(strrchr(text, '@'));
    if (!problem && portal)
        problem = take_user(url, text);
    portal = portal ? portal : text;
    char *path = cut(strchr(portal, '/'));
    if (!problem && path)
        problem = take_path(url, path);
    cut(strchr(portal, ',')); /* iscsiadm writes the portal group after a portal */
    if (!problem && !*portal)
        return "it names no host";
    /* An IPv6 address alone gets the brackets that other programs need in the URLs we print. */
    bool bare = *portal != '[' && strchr(portal, ':') != strrchr(portal, ':');
    if (!problem &&
        snprintf(url->portal, sizeof(url->portal), bare ? "[%s]" : "%s", portal) > ISER_SETTING_MAX)
        return "the host's name is too long";
    return problem ? problem : util_endpoint_check(url->portal);
}

const char *iser_url_parse(struct iser_url *url, const char *text)
{
    char copy[2048];
    size_t length = (size_t)snprintf(copy, sizeof(copy), "%s", text + strspn(text, BLANKS));

    *url = (struct iser_url){0};
    if (length >= sizeof(copy))
        return "it is too long";
    while (length && strchr(BLANKS, copy[length - 1]))
        copy[--length] = '\0';
    const char *problem = parse(url, copy);
    explicit_bzero(copy, sizeof(copy));
    return problem;
}

struct iser_url_text iser_url_text(const struct iser_url *url)
{
    static const char *const schemes[] = {"", "iscsi://", "iser://"};
    struct iser_url_text out;
    char lun[16] = "";

    if (url->has_lun)
        snprintf(lun, sizeof(lun), "/%u", url->lun);
    snprintf(out.text, sizeof(out.text), "%s%s%s%s%s", schemes[url->scheme], url->portal,
             *url->target ? "/" : "", url->target, lun);
    return out;
}

void iser_url_hide_secrets(char *text)
{
    char *user = iser_url_like(text) ? strstr(text, "://") + 3 : text;
    char *options = strstr(user, "?target_"), *password = strstr(user, "target_password=");
    char *at = memrchr(user, '@', options ? (size_t)(options - user) : strlen(user));

    if (password) {
        password = strchr(password, '=') + 1;
        memset(password, '*', strlen(password));
    }
    if (!at)
        return;
    char *mark = memchr(user, '%', (size_t)(at - user));
    if (!mark)
        mark = memchr(user, ':', (size_t)(at - user));
    if (mark)
        memset(mark + 1, '*', (size_t)(at - mark - 1));
}

char *iser_url_show(char *out, size_t size, const char *text)
{
    /* A text that is cut may have lost the '@' that marks its secret. */
    snprintf(out, size, "%s", strlen(text) < size ? text : "...");
    iser_url_hide_secrets(out);
    return out;
}
