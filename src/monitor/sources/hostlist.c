/* Slurm's host lists, such as rack[1-2]n[01-16,20],login1. */
#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "monitor/sources/pattern.h"

#define DIGITS "0123456789"
#define MAX_DIGITS 18
#define MAX_BRACKETS 6 /* in one name; matching tries each way to share digits among them */
#define SEPARATORS ", \t\r\n"

struct range {
    uint64_t first, last;
    size_t width; /* numbers are padded with zeros to that of the first */
};

static const char *read_number(const char *text, uint64_t *number)
{
    size_t length = strspn(text += strspn(text, " "), DIGITS);

    *number = strtoull(text, NULL, 10);
    return length && length <= MAX_DIGITS ? text + length : NULL;
}

/* Reads N or N-M. Returns the comma or bracket after it, or NULL. */
static const char *read_range(const char *text, struct range *range)
{
    range->width = strspn(text + strspn(text, " "), DIGITS);
    text = read_number(text, &range->first);
    range->last = range->first;
    if (text && *text == '-')
        text = read_number(text + 1, &range->last);
    return text && (*text == ',' || *text == ']') ? text : NULL;
}

/* From an opening bracket to the closing one, or NULL if something else than ranges is between. */
static const char *read_brackets(const char *text, struct monitor_hostlist_form *form)
{
    for (struct range range; text && *text != ']';) {
        if (!(text = read_range(text + 1, &range)))
            break;
        form->enumerates |= *text == ',' || range.first != range.last;
        form->descends |= range.first > range.last;
        form->long_range |= range.first != range.last && (range.width > 1 || range.last > 9);
    }
    return text;
}

struct monitor_hostlist_form monitor_hostlist_examine(const char *text)
{
    struct monitor_hostlist_form form = {.valid = true};

    for (unsigned brackets = 0; *text; text++) {
        struct monitor_hostlist_form inner = form;
        const char *end = *text == '[' ? read_brackets(text, &inner) : NULL;

        if (end) {
            form = inner;
            form.has_brackets = true;
            form.valid &= ++brackets <= MAX_BRACKETS;
            text = end;
        } else if (strchr(SEPARATORS, *text)) {
            form.enumerates = form.several = true;
            brackets = 0;
        } else if (!isalnum((unsigned char)*text) && !strchr("-_.:", *text)) {
            form.valid = false;
        }
    }
    return form;
}

static bool range_has(const struct range *range, const char *digits, size_t length)
{
    uint64_t number = 0;

    for (size_t i = 0; i < length; i++)
        number = number * 10 + (digits[i] - '0');
    return number >= range->first && number <= range->last &&
           (length == range->width || (length > range->width && *digits != '0'));
}

static bool brackets_have(const char *text, const char *digits, size_t length)
{
    for (struct range range; text && *text != ']';)
        if ((text = read_range(text + 1, &range)) && range_has(&range, digits, length))
            return true;
    return false;
}

/* Whether the list's first item gives `name`. */
// NOLINTNEXTLINE(misc-no-recursion): at most MAX_BRACKETS deep
static bool item_matches(const char *item, const char *name, bool with_domain)
{
    for (; *item != '['; item++, name++) {
        if (!*item || strchr(SEPARATORS, *item))
            return !*name || (with_domain && *name == '.' && !isdigit((unsigned char)name[1]));
        if (*item != *name)
            return false;
    }
    for (size_t length = UTIL_MIN(strspn(name, DIGITS), MAX_DIGITS); length; length--)
        if (brackets_have(item, name, length) &&
            item_matches(strchr(item, ']') + 1, name + length, with_domain))
            return true;
    return false;
}

static const char *skip_item(const char *list)
{
    while (*(list += strcspn(list, SEPARATORS "[")) == '[')
        list = strchr(list, ']');
    return list;
}

bool monitor_hostlist_matches(const char *list, const char *name, bool with_domain)
{
    while (*(list += strspn(list, SEPARATORS))) {
        if (item_matches(list, name, with_domain))
            return true;
        list = skip_item(list);
    }
    return false;
}

struct expansion {
    bool (*visit)(void *context, const char *name);
    void *context;
    char name[MONITOR_HOST_NAME];
};

/* Visits the names that the list's first item gives, after the `length` bytes that are made. */
// NOLINTNEXTLINE(misc-no-recursion): at most MAX_BRACKETS deep
static bool expand_item(struct expansion *to, const char *item, size_t length)
{
    size_t plain = strcspn(item, SEPARATORS "[");

    if (length + plain + MAX_DIGITS >= sizeof(to->name))
        return false;
    memcpy(to->name + length, item, plain);
    to->name[length += plain] = '\0';
    if (*(item += plain) != '[')
        return to->visit(to->context, to->name);
    const char *rest = strchr(item, ']') + 1;
    for (struct range range; *item != ']' && (item = read_range(item + 1, &range));) {
        for (uint64_t number = range.first; number <= range.last; number++) {
            int digits =
                snprintf(to->name + length, MAX_DIGITS + 1, "%0*" PRIu64, (int)range.width, number);

            if (!expand_item(to, rest, length + digits))
                return false;
        }
    }
    return true;
}

bool monitor_hostlist_expand(const char *list, bool (*visit)(void *context, const char *name),
                             void *context)
{
    struct expansion expansion = {.visit = visit, .context = context};

    for (; *(list += strspn(list, SEPARATORS)); list = skip_item(list))
        if (!expand_item(&expansion, list, 0))
            return false;
    return true;
}
