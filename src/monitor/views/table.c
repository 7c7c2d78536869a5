#include "monitor/views/table.h"

#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "common/util/text.h"
#include "common/util/units.h"

#define LEAST_WIDTH 8
#define COMFORTABLE_WIDTH 22 /* longer text is cut before a column is given up */

struct monitor_quantity monitor_quantity(double value, const char *unit)
{
    static const char *const prefixes[] = {"", "k", "M", "G", "T", "P", "E"};
    struct monitor_quantity result = {"-"};

    if (value > 0 && value < 0.01)
        snprintf(result.text, sizeof(result.text), "<0.01%s", unit);
    else if (value < 1)
        snprintf(result.text, sizeof(result.text), "%.2g%s", value, unit);
    else if (!isnan(value))
        snprintf(result.text, sizeof(result.text), "%.12s%s",
                 util_scaled_text(value, 1000, prefixes, UTIL_COUNT(prefixes)).text, unit);
    return result;
}

void monitor_table_add_line(struct monitor_table *table, const struct monitor_row *row)
{
    if (table->count == table->capacity) {
        table->capacity = table->capacity * 2 + 16;
        table->lines = util_resize(table->lines, table->capacity, sizeof(*table->lines));
    }
    table->lines[table->count] = (struct monitor_line){.row = row, .position = table->count};
    table->count++;
    table->next_cell = 0;
}

static struct monitor_cell *add_cell(struct monitor_table *table, struct monitor_column column,
                                     double value, const char *text)
{
    struct monitor_cell *cell = &table->lines[table->count - 1].cells[table->next_cell];
    char printable[2048];

    table->columns[table->next_cell++] = column;
    table->column_count = table->next_cell;
    cell->value = value;
    cell->text = monitor_format(
        "%s", *text ? util_text_printable(printable, sizeof(printable), text, strlen(text)) : "-");
    return cell;
}

struct monitor_cell *monitor_table_text(struct monitor_table *table, const char *title,
                                        int expendable, const char *text)
{
    return add_cell(table, (struct monitor_column){title, false, expendable, 0}, NAN, text);
}

struct monitor_cell *monitor_table_number(struct monitor_table *table, const char *title,
                                          int expendable, double value, const char *text)
{
    return add_cell(table, (struct monitor_column){title, true, expendable, 0}, value, text);
}

static void free_line(struct monitor_line *line)
{
    for (int i = 0; i < MONITOR_MAX_COLUMNS; i++)
        free(line->cells[i].text);
}

void monitor_table_clear(struct monitor_table *table)
{
    for (size_t i = 0; i < table->count; i++)
        free_line(&table->lines[i]);
    free(table->lines);
    *table = (struct monitor_table){0};
}

void monitor_table_filter(struct monitor_table *table, const char *text)
{
    size_t kept = 0;

    for (size_t i = 0; i < table->count; i++) {
        bool found = false;

        for (int column = 0; column < table->column_count && !found; column++)
            found = strcasestr(table->lines[i].cells[column].text, text);
        if (found)
            table->lines[kept++] = table->lines[i];
        else
            free_line(&table->lines[i]);
    }
    table->count = kept;
}

struct order {
    int column, sign;
    bool numeric;
};

static int compare_lines(const void *left, const void *right, void *data)
{
    const struct order *order = data;
    const struct monitor_line *a = left, *b = right;
    int by_position = (a->position > b->position) - (a->position < b->position);

    if (order->column < 0)
        return by_position * order->sign;
    const struct monitor_cell *x = &a->cells[order->column], *y = &b->cells[order->column];
    int result = order->numeric ? (x->value < y->value) - (x->value > y->value)
                                : strverscmp(x->text, y->text);

    if (!isnan(x->value) != !isnan(y->value))
        return isnan(x->value) ? 1 : -1;
    return result ? result * order->sign : by_position;
}

void monitor_table_sort(struct monitor_table *table, int column, bool reverse)
{
    struct order order = {column, reverse ? -1 : 1, column >= 0 && table->columns[column].numeric};

    if (table->count)
        qsort_r(table->lines, table->count, sizeof(*table->lines), compare_lines, &order);
}

size_t monitor_text_measure(const char *text, int room, int *used)
{
    size_t length = 0;

    for (*used = 0; text[length];) {
        mbstate_t state = {0};
        wchar_t character = (unsigned char)text[length];
        size_t size = character < 0x80 ? 1 : mbrtowc(&character, text + length, 4, &state);
        int width = size > 1 && size <= 4 ? UTIL_MAX(wcwidth(character), 0) : 1;

        if (*used + width > room)
            break;
        *used += width;
        length += size <= 4 ? size : 1;
    }
    return length;
}

/* The width of a line, with every column of text cut to `limit`. */
static int line_width(const struct monitor_table *table, int limit)
{
    int sum = -1;

    for (int i = 0; i < table->column_count; i++) {
        const struct monitor_column *column = &table->columns[i];
        if (column->width)
            sum += 1 + (column->numeric ? column->width : UTIL_MIN(column->width, limit));
    }
    return sum;
}

static bool drop_column(struct monitor_table *table)
{
    struct monitor_column *choice = NULL;

    for (struct monitor_column *c = table->columns; c < table->columns + table->column_count; c++)
        if (c->width && c->expendable && (!choice || c->expendable >= choice->expendable))
            choice = c;
    if (choice)
        choice->width = 0;
    return choice;
}

void monitor_table_fit(struct monitor_table *table, int width)
{
    for (int i = 0; i < table->column_count; i++) {
        struct monitor_column *column = &table->columns[i];

        /* Numbers keep some room, so that a live table does not jitter. */
        column->width = UTIL_MAX((int)strlen(column->title), column->numeric && width ? 5 : 0);
        for (size_t line = 0; line < table->count; line++) {
            int used;

            monitor_text_measure(table->lines[line].cells[i].text, INT16_MAX, &used);
            column->width = UTIL_MAX(column->width, used);
        }
    }
    if (!width)
        return;
    while (line_width(table, COMFORTABLE_WIDTH) > width && drop_column(table))
        continue;
    int limit = width;
    while (limit > LEAST_WIDTH && line_width(table, limit) > width)
        limit--;
    for (int i = 0; i < table->column_count; i++)
        if (!table->columns[i].numeric)
            table->columns[i].width = UTIL_MIN(table->columns[i].width, limit);
}

char *monitor_table_pad(const struct monitor_column *column, const char *text)
{
    int used;
    size_t length = monitor_text_measure(text, column->width, &used);

    if (text[length]) {
        length = monitor_text_measure(text, column->width - 1, &used);
        return monitor_format("%.*s%-*s", (int)length, text, column->width - used, "~");
    }
    if (column->numeric)
        return monitor_format("%*s%s", column->width - used, "", text);
    return monitor_format("%s%*s", text, column->width - used, "");
}

static void print_line(const struct monitor_table *table, const struct monitor_line *line,
                       FILE *out)
{
    for (int i = 0; i < table->column_count; i++) {
        const struct monitor_column *column = &table->columns[i];
        const char *text = line ? line->cells[i].text : column->title;
        bool last = i + 1 == table->column_count;
        char *padded = last && !column->numeric ? NULL : monitor_table_pad(column, text);

        fputs(padded ? padded : text, out);
        fputs(last ? "\n" : "  ", out);
        free(padded);
    }
}

void monitor_table_print(struct monitor_table *table, FILE *out)
{
    monitor_table_fit(table, 0);
    print_line(table, NULL, out);
    for (size_t i = 0; i < table->count; i++)
        print_line(table, &table->lines[i], out);
}
