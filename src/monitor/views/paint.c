/* Draws the live view: two lines of heading, a table, two lines about the selection, the keys. */
#include <curses.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/text.h"
#include "monitor/views/screen.h"

#define HEADING_LINES 3 /* with the table's titles */
#define FOOTER_LINES 3
#define ALARM_PAIR 1

static attr_t alarm_style(void)
{
    return A_BOLD | (has_colors() ? COLOR_PAIR(ALARM_PAIR) : A_UNDERLINE);
}

void monitor_paint_start(void)
{
    if (has_colors()) {
        start_color();
        init_pair(ALARM_PAIR, COLOR_RED, use_default_colors() == OK ? -1 : COLOR_BLACK);
    }
    curs_set(0);
}

int monitor_paint_room(void)
{
    return UTIL_MAX(LINES - HEADING_LINES - FOOTER_LINES, 1);
}

/* Puts anybody's text at a column of a line, cut at the edge. Returns the next column. */
static int put(int y, int x, attr_t style, const char *text)
{
    char printable[2048];
    int used;

    util_text_printable(printable, sizeof(printable), text, strlen(text));
    size_t length = monitor_text_measure(printable, COLS - x, &used);
    attrset(style);
    mvaddnstr(y, x, printable, (int)length);
    attrset(A_NORMAL);
    return x + used;
}

static void paint_line(int y, const struct monitor_table *table, const struct monitor_line *line,
                       attr_t style, const char *sorted)
{
    int x = 0;

    mvhline(y, 0, ' ' | style, COLS);
    for (int i = 0; i < table->column_count; i++) {
        const struct monitor_column *column = &table->columns[i];
        bool marked = line ? line->cells[i].alarm : sorted && !strcmp(sorted, column->title);

        if (!column->width)
            continue;
        char *text = monitor_table_pad(column, line ? line->cells[i].text : column->title);
        put(y, x, !marked ? style : line ? style | alarm_style() : style | A_REVERSE, text);
        x += column->width + 1;
        free(text);
    }
}

static void paint_heading(const struct monitor_screen *screen)
{
    char *summary = screen->snapshot ? monitor_watch_summary(screen->watch, screen->snapshot)
                                     : monitor_format("reading...");
    int x = put(0, 0, A_BOLD, "verbena top ");

    if (screen->scope.host)
        x = put(0, put(0, x, A_BOLD, screen->scope.host->name), A_NORMAL, " ");
    if (screen->scope.process)
        x = put(0, put(0, x, A_BOLD, screen->scope.process->command), A_NORMAL, " ");
    x = put(0, x, strstr(summary, "DOWN") ? alarm_style() : A_NORMAL, summary);
    if (screen->paused)
        put(0, x, A_BOLD, " PAUSED");
    free(summary);

    x = 0;
    for (int view = 0; view < MONITOR_VIEWS; view++) {
        char *tab = monitor_format(" %d %s ", view + 1, monitor_view_names[view]);
        x = put(1, x, view == (int)screen->page.view ? A_REVERSE : A_NORMAL, tab);
        free(tab);
    }
}

static const char *why_empty(const struct monitor_screen *screen)
{
    enum monitor_view view = screen->page.view;

    if (!screen->snapshot)
        return "";
    if (*screen->page.filter)
        return "Nothing matches the filter. Esc clears it.";
    if (view == MONITOR_VIEW_SUSPECTS)
        return "No counter that was read shows a fault.";
    if (view == MONITOR_VIEW_ENDPOINTS && !screen->watch->local)
        return "Endpoints are shown only on the host itself.";
    if (view >= MONITOR_VIEW_PROCESSES && !screen->watch->local && !screen->page.has_host)
        return "Choose a host first: 2, then Enter.";
    if (view == MONITOR_VIEW_PAIRS)
        return "No traffic by peer. On adapters, that takes 'verbena trace' or sFlow.";
    if (view == MONITOR_VIEW_JOBS)
        return "No process with an RDMA device is in a Slurm job or a pod.";
    return "None.";
}

/* This and the next two return the first line that they leave free. */
static int paint_table(struct monitor_screen *screen)
{
    struct monitor_table *table = &screen->table;
    size_t room = monitor_paint_room();
    int y = HEADING_LINES;

    if (!table->count) {
        put(y, 0, A_NORMAL, why_empty(screen));
        return y + 1;
    }
    screen->first_shown =
        UTIL_MIN(screen->first_shown, table->count - UTIL_MIN(room, table->count));
    screen->first_shown = UTIL_MIN(screen->first_shown, screen->cursor);
    if (screen->cursor >= screen->first_shown + room)
        screen->first_shown = screen->cursor + 1 - room;
    paint_line(y - 1, table, NULL, A_BOLD, screen->page.sort);
    for (size_t i = screen->first_shown; i < table->count && i < screen->first_shown + room; i++)
        paint_line(y++, table, &table->lines[i], i == screen->cursor ? A_REVERSE : A_NORMAL, NULL);
    return y;
}

static int paint_below(const struct monitor_table *table, int y)
{
    int end = LINES - FOOTER_LINES - 1;

    if (!table->count || y + 3 > end)
        return y;
    paint_line(++y, table, NULL, A_BOLD, NULL);
    for (size_t i = 0; i < table->count && ++y < end; i++)
        paint_line(y, table, &table->lines[i], A_NORMAL, NULL);
    return y + 1;
}

static int paint_unseen(const struct monitor_snapshot *snapshot, int y)
{
    int end = LINES - FOOTER_LINES;

    if (!snapshot->unseen_count || y + 3 > end)
        return y;
    put(++y, 0, A_BOLD, "Not seen");
    for (unsigned i = 0; i < snapshot->unseen_count && ++y < end; i++)
        put(y, 2, A_NORMAL, snapshot->unseen[i]);
    return y + 1;
}

/* The worst suspect of `host`, or of all that are shown if it is NULL. */
static char *worst_suspect(const struct monitor_snapshot *snapshot, const struct monitor_host *host)
{
    char label[2 * MONITOR_NAME];

    monitor_each (struct monitor_suspect, suspect, &snapshot->suspects) {
        const struct monitor_host *its = suspect->row.host;

        if (host ? !its || its == host : monitor_row_shown(&suspect->row))
            return monitor_format("Worst: %s %s: %s", its ? its->name : "*",
                                  monitor_suspect_label(suspect, label, sizeof(label)),
                                  suspect->reason);
    }
    return NULL;
}

/* What there is to say about the selection, or else about the whole. */
static char *remark(const struct monitor_screen *screen)
{
    const struct monitor_snapshot *snapshot = screen->snapshot;
    const struct monitor_row *row =
        screen->table.count ? screen->table.lines[screen->cursor].row : NULL;
    enum monitor_view view = screen->page.view;
    char *text = NULL;

    if (*snapshot->note)
        return monitor_format("%s", snapshot->note);
    if (row && view == MONITOR_VIEW_HOSTS && *row->host->problem)
        return monitor_format("%s is down: %s", row->host->instance, row->host->problem);
    if (row && view == MONITOR_VIEW_HOSTS && (text = worst_suspect(snapshot, row->host)))
        return text;
    if (row && view == MONITOR_VIEW_SUSPECTS)
        return monitor_format("%s", ((const struct monitor_suspect *)row)->reason);
    if (row && view == MONITOR_VIEW_PORTS && ((const struct monitor_port *)row)->reason)
        return monitor_format("%s", ((const struct monitor_port *)row)->reason);
    if (row && view != MONITOR_VIEW_HOSTS && *(text = monitor_view_trouble(snapshot, row)))
        return text;
    free(text);
    if ((text = worst_suspect(snapshot, screen->scope.host)) || !snapshot->unseen_count)
        return text;
    return monitor_format("Not seen: %s%s", snapshot->unseen[0],
                          snapshot->unseen_count > 1 ? " (1 lists more)" : "");
}

/* The bytes of `text` that fill a line, up to a blank if there is one. */
static size_t line_length(const char *text)
{
    int used;
    size_t length = monitor_text_measure(text, COLS, &used);
    const char *blank = text[length] ? memrchr(text, ' ', length) : NULL;

    return blank ? (size_t)(blank - text) + 1 : length ? length : strlen(text);
}

/* It has two lines above the keys, and grows upwards into those below `free_line`. */
static void paint_remark(const struct monitor_screen *screen, int free_line)
{
    char *text = screen->snapshot ? remark(screen) : NULL;
    int lines = 0;

    if (!text)
        return;
    for (const char *rest = text; *rest; rest += line_length(rest))
        lines++;
    int y = UTIL_MIN(UTIL_MAX(LINES - 1 - lines, free_line + 1), LINES - FOOTER_LINES);
    for (char *rest = text; *rest && y < LINES - 1; y++) {
        size_t length = line_length(rest);
        char next = rest[length];

        if (y < LINES - 2)
            rest[length] = '\0';
        put(y, 0, alarm_style(), rest);
        rest[length] = next;
        rest += length;
    }
    free(text);
}

static void paint_keys(const struct monitor_screen *screen)
{
    char *place =
        monitor_format(" %zu/%zu", screen->cursor + !!screen->table.count, screen->table.count);

    if (screen->typing || *screen->page.filter)
        put(LINES - 1,
            put(LINES - 1, put(LINES - 1, 0, A_BOLD, "filter: "), A_NORMAL, screen->page.filter),
            A_NORMAL, screen->typing ? "_" : "  (Esc clears it)");
    else
        put(LINES - 1, 0, A_DIM,
            "q quit  Enter open  Esc back  s sort  r reverse  / filter  ? help");
    put(LINES - 1, UTIL_MAX(COLS - 1 - (int)strlen(place), 0), A_NORMAL, place);
    free(place);
}

static void paint_help(void)
{
    static const char *const lines[] = {
        "1 to 8, Tab        choose a view",
        "Up, Down, k, j     move; PgUp, PgDn, Home and End too",
        "Enter              open: a host's ports, a port's or job's processes, their QPs",
        "Esc, Backspace     clear the filter, or go back",
        "s or >, <          sort by the next or the previous column",
        "r                  reverse the order",
        "/                  show only the lines that contain some text",
        "Space              pause",
        "q                  quit",
        "",
        "b/s is bits a second, headers included; '-' is unknown. HISTORY is the last",
        "ten rates, against their highest. Errors are red. Traced programs on adapters",
        "show payload alone. P50 and P99 are latency. Any key closes this page.",
    };

    for (size_t i = 0; i < UTIL_COUNT(lines); i++)
        put(HEADING_LINES + (int)i, 1, A_NORMAL, lines[i]);
}

void monitor_paint(struct monitor_screen *screen)
{
    erase();
    paint_heading(screen);
    if (screen->helping) {
        paint_help();
    } else {
        int y = paint_table(screen);

        if (screen->page.view == MONITOR_VIEW_SUSPECTS && screen->snapshot)
            y = paint_unseen(screen->snapshot, y);
        else
            y = paint_below(&screen->below, y);
        if (LINES > HEADING_LINES + FOOTER_LINES) {
            paint_remark(screen, y);
            paint_keys(screen);
        }
    }
    refresh();
}
