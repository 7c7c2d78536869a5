/* Writes named values as JSON, or as the indented lines of `dump -v`, from the same calls. */
#pragma once

#include "inspect/print/out.h"

struct inspect_fields {
    struct inspect_out *out;
    bool json;
    bool first; /* nothing has been written in the open object or array */
    unsigned column;
};

/* A NULL name is for the outermost value, and for the members of an array, which only JSON has. */
void inspect_open(struct inspect_fields *fields, const char *name);
void inspect_close(struct inspect_fields *fields);
void inspect_open_array(struct inspect_fields *fields, const char *name);
void inspect_close_array(struct inspect_fields *fields);

/* For the inline functions below, in which a name's length is a constant. */
char *inspect_field_begin_text(struct inspect_fields *fields, const char *name);

/* Writes what precedes a value. */
__attribute__((always_inline)) static inline char *
inspect_field_begin(struct inspect_fields *fields, const char *name)
{
    if (!fields->json)
        return inspect_field_begin_text(fields, name);

    char *at = inspect_out_begin(fields->out);

    *at = ',';
    at += !fields->first;
    fields->first = false;
    return name ? inspect_put_text(inspect_put_text(inspect_put_text(at, "\""), name), "\":") : at;
}

void inspect_field_number(struct inspect_fields *fields, char *at, uint64_t value);
void inspect_field_hex(struct inspect_fields *fields, char *at, uint64_t value, unsigned width);
void inspect_field_flag(struct inspect_fields *fields, char *at, bool value);

__attribute__((always_inline)) static inline void inspect_number(struct inspect_fields *fields,
                                                                 const char *name, uint64_t value)
{
    inspect_field_number(fields, inspect_field_begin(fields, name), value);
}

__attribute__((always_inline)) static inline void
inspect_hex(struct inspect_fields *fields, const char *name, uint64_t value, unsigned width)
{
    inspect_field_hex(fields, inspect_field_begin(fields, name), value, width);
}

__attribute__((always_inline)) static inline void inspect_flag(struct inspect_fields *fields,
                                                               const char *name, bool value)
{
    inspect_field_flag(fields, inspect_field_begin(fields, name), value);
}

void inspect_signed(struct inspect_fields *fields, const char *name, int64_t value);
void inspect_null(struct inspect_fields *fields, const char *name);
void inspect_host(struct inspect_fields *fields, const char *name, const struct in6_addr *host);

/* value / 10^decimals, exactly. */
void inspect_decimal(struct inspect_fields *fields, const char *name, uint64_t value,
                     unsigned decimals);

/* `text` is printable UTF-8, or NULL for unknown. */
void inspect_text(struct inspect_fields *fields, const char *name, const char *text);

/* In hexadecimal. `count` is at most 512. */
void inspect_bytes(struct inspect_fields *fields, const char *name, const uint8_t *bytes,
                   size_t count);

static inline void inspect_number_if(struct inspect_fields *fields, const char *name, bool known,
                                     uint64_t value)
{
    if (known)
        inspect_number(fields, name, value);
    else
        inspect_null(fields, name);
}
