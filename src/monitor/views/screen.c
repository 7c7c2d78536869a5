/* The live view's keys and its loop. A thread does the reading, so a hung exporter holds no key up.
 */
#include "monitor/views/screen.h"

#include <curses.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/log.h"

#define MAX_DEPTH 8
#define ESCAPE 27
#define DELETE 127

struct reader {
    const struct monitor_watch *watch;
    const struct monitor_snapshot *before;
    char detailed[MONITOR_HOST_NAME];
    struct monitor_snapshot *result;
    int done; /* an eventfd */
    pthread_t thread;
    bool running;
    uint64_t due;
};

struct session {
    struct monitor_screen screen;
    struct monitor_page trail[MAX_DEPTH]; /* where Esc leads */
    int depth;
    struct reader reader;
};

static int column_index(const struct monitor_table *table, const char *title)
{
    for (int i = 0; title && i < table->column_count; i++)
        if (!strcmp(table->columns[i].title, title))
            return i;
    return -1;
}

static void build_tables(struct monitor_screen *screen)
{
    const struct monitor_page *page = &screen->page;
    struct monitor_table *table = &screen->table;

    monitor_view_build(table, page->view, screen->snapshot, &screen->scope);
    if (*page->filter)
        monitor_table_filter(table, page->filter);
    else if (page->view == MONITOR_VIEW_HOSTS)
        monitor_view_build(&screen->below, MONITOR_VIEW_PAIRS, screen->snapshot, &screen->scope);
    else if (page->view == MONITOR_VIEW_PORTS)
        monitor_view_build(&screen->below, MONITOR_VIEW_PROCESSES, screen->snapshot,
                           &screen->scope);
    monitor_table_sort(table, column_index(table, page->sort), page->reverse);
    monitor_table_fit(table, COLS);
    monitor_table_fit(&screen->below, COLS);
}

static void rebuild(struct monitor_screen *screen)
{
    const struct monitor_page *page = &screen->page;

    monitor_table_clear(&screen->table);
    monitor_table_clear(&screen->below);
    screen->cursor = 0;
    if (!screen->snapshot)
        return;
    screen->scope = (struct monitor_scope){
        .host = page->has_host ? monitor_row_find(&screen->snapshot->hosts, page->host) : NULL,
        .process = page->has_process ? &page->owner : NULL,
        .job = page->has_job ? &page->owner : NULL,
        .history = screen->watch->at ? NULL : &screen->history,
    };
    if (screen->scope.host || !page->has_host)
        build_tables(screen);
    for (size_t i = 0; page->has_selection && i < screen->table.count; i++)
        if (screen->table.lines[i].row->key == page->selection)
            screen->cursor = i;
}

static void move_cursor(struct monitor_screen *screen, long step)
{
    long target = (long)screen->cursor + step, last = (long)screen->table.count - 1;

    if (last < 0)
        return;
    screen->cursor = UTIL_MAX(UTIL_MIN(target, last), 0);
    screen->page.has_selection = true;
    screen->page.selection = screen->table.lines[screen->cursor].row->key;
}

/* Goes round the columns that are on the screen, and the view's own order. */
static void step_sort(struct monitor_screen *screen, int step)
{
    const struct monitor_table *table = &screen->table;
    int places = table->column_count + 1, index = column_index(table, screen->page.sort);

    do
        index = (index + 1 + step + places) % places - 1;
    while (index >= 0 && !table->columns[index].width);
    screen->page.sort = index < 0 ? NULL : table->columns[index].title;
    screen->page.has_selection = false;
}

static void choose_view(struct monitor_page *page, int view)
{
    struct monitor_page next = {.view = (view + MONITOR_VIEWS) % MONITOR_VIEWS, .host = page->host};

    next.has_host = page->has_host && next.view > MONITOR_VIEW_HOSTS;
    *page = next;
}

static void open_selection(struct session *session)
{
    struct monitor_screen *screen = &session->screen;
    enum monitor_view view = screen->page.view;

    if (!screen->table.count || view == MONITOR_VIEW_PAIRS || view == MONITOR_VIEW_QPS ||
        view == MONITOR_VIEW_ENDPOINTS)
        return;
    const struct monitor_row *row = screen->table.lines[screen->cursor].row;
    struct monitor_page next = {.has_host = row->host, .host = row->host ? row->host->row.key : 0};

    if (view == MONITOR_VIEW_PROCESSES) {
        next.view = MONITOR_VIEW_QPS;
        next.has_process = true;
        next.owner = ((const struct monitor_process *)row)->owner;
    } else if (view == MONITOR_VIEW_JOBS) {
        next.view = MONITOR_VIEW_PROCESSES;
        next.has_job = true;
        next.owner = ((const struct monitor_job *)row)->owner;
    } else {
        next.view = view == MONITOR_VIEW_PORTS ? MONITOR_VIEW_PROCESSES : MONITOR_VIEW_PORTS;
    }
    move_cursor(screen, 0);
    session->depth = UTIL_MIN(session->depth, MAX_DEPTH - 1);
    session->trail[session->depth++] = screen->page;
    screen->page = next;
}

static void go_back(struct session *session)
{
    struct monitor_page *page = &session->screen.page;

    if (*page->filter)
        *page->filter = '\0';
    else if (session->depth)
        *page = session->trail[--session->depth];
}

static bool is_enter(int key)
{
    return key == '\n' || key == '\r' || key == KEY_ENTER;
}

static bool is_backspace(int key)
{
    return key == KEY_BACKSPACE || key == DELETE || key == '\b';
}

static void type_filter(struct monitor_screen *screen, int key)
{
    char *filter = screen->page.filter;
    size_t length = strlen(filter);

    if (is_backspace(key)) {
        /* A whole UTF-8 character. */
        while (length && (filter[--length] & 0xc0) == 0x80)
            continue;
    } else if (key >= ' ' && key <= UINT8_MAX && length + 1 < sizeof(screen->page.filter)) {
        filter[length++] = (char)key;
    }
    filter[key == ESCAPE ? 0 : length] = '\0';
    screen->typing = key != ESCAPE && !is_enter(key);
}

/* How far a key moves the cursor; 0 if it is no such key. */
static long stride_of(int key)
{
    switch (key) {
    case KEY_UP:
    case 'k':
        return -1;
    case KEY_DOWN:
    case 'j':
        return 1;
    case KEY_PPAGE:
        return -monitor_paint_room();
    case KEY_NPAGE:
        return monitor_paint_room();
    case KEY_HOME:
        return -INT32_MAX;
    case KEY_END:
        return INT32_MAX;
    default:
        return 0;
    }
}

static void command(struct session *session, int key)
{
    struct monitor_screen *screen = &session->screen;
    struct monitor_page *page = &screen->page;

    if (key >= '1' && key < '1' + MONITOR_VIEWS) {
        choose_view(page, key - '1');
    } else if (key == '\t' || key == KEY_BTAB) {
        choose_view(page, (int)page->view + (key == '\t' ? 1 : -1));
    } else if (is_enter(key) || key == KEY_RIGHT) {
        open_selection(session);
    } else if (key == ESCAPE || key == KEY_LEFT || is_backspace(key)) {
        go_back(session);
    } else if (key == 's' || key == '>' || key == '<') {
        step_sort(screen, key == '<' ? -1 : 1);
    } else if (key == 'r') {
        page->reverse = !page->reverse;
        page->has_selection = false;
    }
    screen->typing = key == '/';
    screen->helping = key == '?' || key == 'h';
    screen->paused ^= key == ' ';
}

/* Returns false to quit. */
static bool press(struct session *session, int key)
{
    struct monitor_screen *screen = &session->screen;

    if (key == KEY_RESIZE) {
        clearok(stdscr, true);
    } else if (screen->typing) {
        type_filter(screen, key);
    } else if (key == 'q' || key == 'Q') {
        return false;
    } else if (screen->helping) {
        screen->helping = false;
    } else if (stride_of(key)) {
        move_cursor(screen, stride_of(key));
        return true;
    } else {
        command(session, key);
    }
    rebuild(screen);
    return true;
}

static void *read_snapshot(void *context)
{
    struct reader *reader = context;
    bool failed;

    reader->result = monitor_watch_read(reader->watch, reader->before, reader->detailed, &failed);
    eventfd_write(reader->done, 1);
    return NULL;
}

static void start_reading(struct session *session)
{
    struct reader *reader = &session->reader;
    const struct monitor_host *host = session->screen.scope.host;
    sigset_t all, usual;

    reader->before = session->screen.snapshot;
    reader->due = util_now() + (uint64_t)(reader->watch->interval * UTIL_SECOND);
    MONITOR_SET(reader->detailed, host && !host->is_switch ? host->instance : "");
    /* A resize has to interrupt the thread that draws. */
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &usual);
    reader->running = !pthread_create(&reader->thread, NULL, read_snapshot, reader);
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
}

static void finish_reading(struct session *session)
{
    struct monitor_screen *screen = &session->screen;
    struct monitor_snapshot *old = screen->snapshot;
    eventfd_t count;

    eventfd_read(session->reader.done, &count);
    pthread_join(session->reader.thread, NULL);
    session->reader.running = false;
    screen->snapshot = session->reader.result;
    monitor_history_record(&screen->history, screen->snapshot);
    rebuild(screen);
    monitor_snapshot_free(old);
}

/* Waits for a key or a snapshot, and deals with it. Returns false to quit. */
static bool turn(struct session *session)
{
    struct reader *reader = &session->reader;
    struct pollfd watched[] = {{STDIN_FILENO, POLLIN, 0}, {reader->done, POLLIN, 0}};
    uint64_t now = util_now();

    if (!reader->running && !session->screen.paused && now >= reader->due)
        start_reading(session);
    /* Never long: a resize may slip in just before the wait. */
    uint64_t wait = reader->due > now ? UTIL_MIN(reader->due - now, UTIL_SECOND) : UTIL_SECOND;
    poll(watched, UTIL_COUNT(watched), (int)(wait / UTIL_MS) + 1);
    if (watched[1].revents)
        finish_reading(session);
    for (int key; (key = getch()) != ERR;)
        if (!press(session, key))
            return false;
    return !(watched[0].revents & (POLLHUP | POLLERR | POLLNVAL));
}

bool monitor_screen_run(const struct monitor_watch *watch)
{
    /* The reader may outlive this call. */
    static struct session session;
    SCREEN *terminal = newterm(NULL, stdout, stdin);

    if (!terminal) {
        util_log("cannot draw on this terminal: set TERM, or use --once");
        return false;
    }
    session.screen.watch = session.reader.watch = watch;
    session.screen.page.view = watch->local ? MONITOR_VIEW_PORTS : MONITOR_VIEW_HOSTS;
    session.reader.done = eventfd(0, EFD_CLOEXEC);
    cbreak();
    noecho();
    keypad(stdscr, true);
    nodelay(stdscr, true);
    set_escdelay(50);
    monitor_paint_start();
    do
        monitor_paint(&session.screen);
    while (turn(&session));
    endwin();
    return true;
}
