#include "inspect/print/fields.h"

#define INDENT "                 "
#define WRAP_COLUMN 84

char *inspect_field_begin_text(struct inspect_fields *fields, const char *name)
{
    char *at = inspect_out_begin(fields->out);

    if (fields->column + strlen(name) > WRAP_COLUMN) {
        at = inspect_put_text(at, "\n" INDENT);
        inspect_out_end(fields->out, at);
        fields->column = sizeof(INDENT) - 1;
    }
    *at++ = ' ';
    fields->first = false;
    return inspect_put_text(inspect_put_text(at, name), "=");
}

static char *begin(struct inspect_fields *fields, const char *name)
{
    return inspect_field_begin(fields, name);
}

static void end(struct inspect_fields *fields, const char *at)
{
    fields->column += (unsigned)(at - (fields->out->buffer + fields->out->used));
    inspect_out_end(fields->out, at);
}

void inspect_open(struct inspect_fields *fields, const char *name)
{
    if (fields->json) {
        end(fields, inspect_put_text(begin(fields, name), "{"));
    } else {
        inspect_out_format(fields->out, "    %-13s", name);
        fields->column = sizeof(INDENT) - 1;
    }
    fields->first = true;
}

void inspect_close(struct inspect_fields *fields)
{
    end(fields, inspect_put_text(inspect_out_begin(fields->out), fields->json ? "}" : "\n"));
    fields->first = false;
}

void inspect_open_array(struct inspect_fields *fields, const char *name)
{
    end(fields, inspect_put_text(begin(fields, name), "["));
    fields->first = true;
}

void inspect_close_array(struct inspect_fields *fields)
{
    end(fields, inspect_put_text(inspect_out_begin(fields->out), "]"));
    fields->first = false;
}

void inspect_field_number(struct inspect_fields *fields, char *at, uint64_t value)
{
    end(fields, inspect_put_number(at, value));
}

void inspect_field_hex(struct inspect_fields *fields, char *at, uint64_t value, unsigned width)
{
    end(fields, fields->json ? inspect_put_number(at, value) : inspect_put_hex(at, value, width));
}

void inspect_field_flag(struct inspect_fields *fields, char *at, bool value)
{
    if (!fields->json)
        end(fields, inspect_put_number(at, value));
    else
        end(fields, value ? inspect_put_text(at, "true") : inspect_put_text(at, "false"));
}

void inspect_null(struct inspect_fields *fields, const char *name)
{
    end(fields, inspect_put_text(begin(fields, name), fields->json ? "null" : "?"));
}

void inspect_decimal(struct inspect_fields *fields, const char *name, uint64_t value,
                     unsigned decimals)
{
    uint64_t unit = 1;

    for (unsigned i = 0; i < decimals; i++)
        unit *= 10;

    char *at = inspect_put_number(begin(fields, name), value / unit);

    *at++ = '.';
    end(fields, inspect_put_digits(at, value % unit, decimals));
}

static char *quote_if(char *at, bool quoted)
{
    *at = '"';
    return at + quoted;
}

void inspect_host(struct inspect_fields *fields, const char *name, const struct in6_addr *host)
{
    char *at = quote_if(begin(fields, name), fields->json);

    end(fields, quote_if(inspect_put_host(at, host), fields->json));
}

void inspect_text(struct inspect_fields *fields, const char *name, const char *text)
{
    if (!text) {
        inspect_null(fields, name);
        return;
    }

    bool quoted = fields->json || strchr(text, ' ');

    end(fields, quote_if(begin(fields, name), quoted));
    while (*text) {
        char *at = inspect_out_begin(fields->out);

        for (size_t i = 0; *text && i < INSPECT_OUT_ROOM / 2; i++) {
            if (*text == '"' || *text == '\\')
                *at++ = '\\';
            *at++ = *text++;
        }
        end(fields, at);
    }
    end(fields, quote_if(inspect_out_begin(fields->out), quoted));
}

void inspect_bytes(struct inspect_fields *fields, const char *name, const uint8_t *bytes,
                   size_t count)
{
    char *at = quote_if(begin(fields, name), fields->json);

    for (size_t i = 0; i < count; i++) {
        *at++ = "0123456789abcdef"[bytes[i] >> 4];
        *at++ = "0123456789abcdef"[bytes[i] & 0xf];
    }
    end(fields, quote_if(at, fields->json));
}

void inspect_signed(struct inspect_fields *fields, const char *name, int64_t value)
{
    char *at = inspect_put_text(begin(fields, name), value < 0 ? "-" : "");

    end(fields, inspect_put_number(at, value < 0 ? -(uint64_t)value : (uint64_t)value));
}
