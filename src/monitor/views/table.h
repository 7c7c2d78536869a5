/* Tables of text, for a terminal or a pipe. */
#pragma once

#include "monitor/model/model.h"

#define MONITOR_MAX_COLUMNS 20

struct monitor_column {
    const char *title;
    bool numeric;       /* stands to the right, and sorts from the largest */
    uint8_t expendable; /* where room is short, the highest goes first; 0 stays */
    int width;          /* set by monitor_table_fit; 0 if it is left out */
};

struct monitor_cell {
    char *text;   /* safe on a terminal */
    double value; /* NAN in a column of text, or if unknown */
    bool alarm;
};

struct monitor_line {
    const struct monitor_row *row;
    size_t position;
    struct monitor_cell cells[MONITOR_MAX_COLUMNS];
};

/* A zeroed table is empty. Its first line defines the columns. */
struct monitor_table {
    struct monitor_column columns[MONITOR_MAX_COLUMNS];
    int column_count, next_cell;
    struct monitor_line *lines;
    size_t count, capacity;
};

/* A quantity in few characters, such as "12.3G"; "-" if unknown. */
struct monitor_quantity {
    char text[24];
};
struct monitor_quantity monitor_quantity(double value, const char *unit);

void monitor_table_add_line(struct monitor_table *table, const struct monitor_row *row);

/* Add a cell to the last line. The text may be anybody's; "" is shown as "-". */
struct monitor_cell *monitor_table_text(struct monitor_table *table, const char *title,
                                        int expendable, const char *text);
struct monitor_cell *monitor_table_number(struct monitor_table *table, const char *title,
                                          int expendable, double value, const char *text);

/* Keeps the lines that have `text` in some cell, in either case. */
void monitor_table_filter(struct monitor_table *table, const char *text);

/* Column -1 stands for the order in which the lines were added. */
void monitor_table_sort(struct monitor_table *table, int column, bool reverse);

/* Sets the columns' widths for a screen of `width`, or for their full text if it is 0. */
void monitor_table_fit(struct monitor_table *table, int width);

/* How many bytes of `text` fit in `room` places on the screen, and in *used how many they take. */
size_t monitor_text_measure(const char *text, int room, int *used);

/* Pads or cuts `text` to the column's width. The caller frees the result. */
char *monitor_table_pad(const struct monitor_column *column, const char *text);

/* Prints the titles and every line, in full. */
void monitor_table_print(struct monitor_table *table, FILE *out);

void monitor_table_clear(struct monitor_table *table);
