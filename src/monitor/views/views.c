#include "monitor/views/views.h"

#include <stdlib.h>
#include <string.h>

#include "common/util/text.h"
#include "common/util/units.h"
#include "monitor/model/work.h"

const char *const monitor_view_names[MONITOR_VIEWS] = {"Suspects",  "Hosts", "Ports",     "Pairs",
                                                       "Processes", "QPs",   "Endpoints", "Jobs"};

struct builder {
    struct monitor_table *table;
    const struct monitor_snapshot *snapshot;
    const struct monitor_scope *scope;
    bool any_work, any_wire_bytes; /* among the view's rows */
};

static double total_of(uint64_t total)
{
    return total == MONITOR_UNKNOWN ? NAN : (double)total;
}

static double value_of(const struct monitor_snapshot *snapshot, const struct monitor_row *row,
                       int counter)
{
    return snapshot->seconds ? row->rate[counter] : total_of(row->total[counter]);
}

static struct monitor_cell *add_quantity(struct builder *b, const char *title, int expendable,
                                         double value)
{
    return monitor_table_number(b->table, title, expendable, value,
                                monitor_quantity(value, "").text);
}

/* A number that is shown in full. */
static void add_integer(struct builder *b, const char *title, int expendable, double value)
{
    char text[32] = "";

    if (!isnan(value))
        snprintf(text, sizeof(text), "%.0f", value);
    monitor_table_number(b->table, title, expendable, value, text);
}

static void add_id(struct builder *b, const char *title, int expendable, uint32_t id)
{
    add_integer(b, title, expendable, id ? (double)id : NAN);
}

/* As --explain, dump and the stock tools write it. */
static void add_qp_number(struct builder *b, const char *title, int expendable, uint32_t number,
                          bool known)
{
    char text[16] = "";

    if (known)
        snprintf(text, sizeof(text), "0x%06x", number);
    monitor_table_number(b->table, title, expendable, known ? (double)number : NAN, text);
}

static void add_host(struct builder *b, const struct monitor_row *row)
{
    if (!b->scope->host && *row->host->instance)
        monitor_table_text(b->table, "HOST", 0, row->host->name);
}

static void add_history(struct builder *b, const struct monitor_row *row, int expendable)
{
    char text[4 * MONITOR_HISTORY_LENGTH];

    if (b->scope->history) {
        double mean = monitor_history_draw(b->scope->history, row->key, text);
        monitor_table_number(b->table, "HISTORY", expendable, mean, text);
    }
}

static void add_traffic(struct builder *b, const struct monitor_row *row, bool packets)
{
    const struct monitor_snapshot *snapshot = b->snapshot;
    bool rates = snapshot->seconds;
    double unit = rates ? 8 : 1;
    double errors = rates ? monitor_error_rate(row) : total_of(monitor_error_total(row));

    add_quantity(b, rates ? "TX b/s" : "TX-BYTES", 0,
                 value_of(snapshot, row, monitor_bytes_counter(row, MONITOR_tx_bytes)) * unit);
    add_quantity(b, rates ? "RX b/s" : "RX-BYTES", 0,
                 value_of(snapshot, row, monitor_bytes_counter(row, MONITOR_rx_bytes)) * unit);
    if (packets) {
        add_quantity(b, rates ? "TX p/s" : "TX-PKTS", 3,
                     value_of(snapshot, row, MONITOR_tx_packets));
        add_quantity(b, rates ? "RX p/s" : "RX-PKTS", 3,
                     value_of(snapshot, row, MONITOR_rx_packets));
    }
    add_quantity(b, rates ? "ERR/s" : "ERRORS", 0, errors)->alarm = errors > 0;
}

static void add_time(struct builder *b, const char *title, int expendable, double seconds)
{
    monitor_table_number(
        b->table, title, expendable, seconds,
        isnan(seconds) ? "" : util_duration_text((uint64_t)fmin(seconds * 1e9, 1e18)).text);
}

static void add_work(struct builder *b, const struct monitor_row *row)
{
    bool rates = b->snapshot->seconds;

    if (!b->any_work)
        return;
    add_quantity(b, rates ? "OPS/s" : "OPS", 2,
                 monitor_work_operations(row, COUNTERS_OPERATIONS, rates));
    add_time(b, "P50", 3, monitor_latency_quantile(row, 0.5, rates));
    add_time(b, "P99", 3, monitor_latency_quantile(row, 0.99, rates));
}

/* Only Verbena's devices know these, so a table of traced programs does without. */
static void add_recovery(struct builder *b, const struct monitor_row *row)
{
    if (b->any_work && !b->any_wire_bytes)
        return;
    double resent = value_of(b->snapshot, row, MONITOR_retransmitted_packets);
    double naks = value_of(b->snapshot, row, MONITOR_naks_received) +
                  value_of(b->snapshot, row, MONITOR_sequence_naks_received);

    add_quantity(b, "RESENT", 4, resent)->alarm = resent > 0;
    add_quantity(b, "NAKS", 5, naks)->alarm = naks > 0;
    add_quantity(b, "RNR", 5, value_of(b->snapshot, row, MONITOR_rnr_naks_received));
}

static void add_owner(struct builder *b, const struct monitor_owner *owner, int expendable)
{
    if (!b->scope->process) {
        add_id(b, "PID", expendable, owner->pid);
        monitor_table_text(b->table, "COMMAND", 0, owner->command);
    }
}

static void add_port_label(struct builder *b, const struct monitor_port *port)
{
    char label[2 * MONITOR_NAME];

    add_host(b, &port->row);
    monitor_table_text(b->table, "PORT", 0, monitor_port_label(port, label, sizeof(label)))->alarm =
        port->reason;
}

const char *monitor_suspect_label(const struct monitor_suspect *suspect, char *out, size_t size)
{
    return suspect->extent == MONITOR_CLUSTER ? "*" : monitor_port_label(suspect->port, out, size);
}

static void suspect_line(struct builder *b, const void *item)
{
    const struct monitor_suspect *suspect = item;
    char label[2 * MONITOR_NAME];

    add_integer(b, "SCORE", 0, suspect->score);
    if (!b->scope->host && *suspect->port->row.host->instance)
        monitor_table_text(b->table, "HOST", 0, suspect->row.host ? suspect->row.host->name : "*");
    monitor_table_text(b->table, "PORT", 0, monitor_suspect_label(suspect, label, sizeof(label)))
        ->alarm = true;
    monitor_table_text(b->table, "REASON", 0, suspect->reason);
}

static void host_line(struct builder *b, const void *item)
{
    const struct monitor_host *host = item;
    char status[sizeof(host->problem) + 16];

    if (*host->problem)
        snprintf(status, sizeof(status), "DOWN: %s", host->problem);
    else if (host->suspects)
        snprintf(status, sizeof(status), "%u suspect", host->suspects);
    else
        MONITOR_SET(status, host->is_switch ? "switch" : "up");
    monitor_table_text(b->table, "HOST", 0, host->name)->alarm = *host->problem;
    add_integer(b, "PORTS", 2, *host->problem ? NAN : (double)host->ports);
    add_traffic(b, &host->row, false);
    add_history(b, &host->row, 1);
    monitor_table_text(b->table, "STATUS", 0, status)->alarm = *host->problem || host->suspects;
}

static void port_line(struct builder *b, const void *item)
{
    const struct monitor_port *port = item;
    double up = port->fact[MONITOR_UP], state = port->fact[MONITOR_STATE];
    const char *word = state == 2 ? "INIT" : state == 3 ? "ARMED" : up == 0 ? "DOWN" : "ACTIVE";

    add_port_label(b, port);
    monitor_table_text(b->table, "STATE", 1, isnan(up) ? "" : word)->alarm = up == 0;
    add_quantity(b, "LINK", 2, port->fact[MONITOR_LINK_RATE] * 8);
    monitor_table_text(b->table, "NETDEV", 5, port->interface);
    add_integer(b, "MTU", 4, port->fact[MONITOR_MTU]);
    add_traffic(b, &port->row, true);
    add_history(b, &port->row, 1);
}

static void pair_line(struct builder *b, const void *item)
{
    static const struct {
        const char *title;
        enum monitor_counter counter;
        int expendable;
    } columns[] = {{"RESENT/s", MONITOR_retransmitted_packets, 1},
                   {"NAK/s", MONITOR_sequence_naks_received, 1},
                   {"CNP/s", MONITOR_cnps_received, 2},
                   {"DROP/s", MONITOR_tx_discards, 3}};
    const struct monitor_flow *pair = item;
    enum monitor_counter bytes = monitor_bytes_counter(&pair->row, MONITOR_tx_bytes);

    monitor_table_text(b->table, "FROM", 0, pair->src);
    monitor_table_text(b->table, "TO", 0, pair->dst);
    add_quantity(b, "TX b/s", 0, pair->row.rate[bytes] * 8);
    add_quantity(b, "BYTES", 0, total_of(pair->row.total[bytes]));
    if (b->any_work) {
        double failed = pair->row.rate[MONITOR_completion_errors];

        add_quantity(b, "REQ/s", 1, monitor_work_operations(&pair->row, COUNTERS_RECEIVE, true));
        add_time(b, "LATENCY", 1, monitor_latency_mean(&pair->row, true));
        add_quantity(b, "FAILED/s", 1, failed)->alarm = failed > 0;
    }
    for (size_t i = 0; i < UTIL_COUNT(columns); i++) {
        double rate = pair->row.rate[columns[i].counter];

        add_quantity(b, columns[i].title, columns[i].expendable, rate)->alarm =
            rate > 0 && columns[i].counter != MONITOR_cnps_received;
    }
    add_history(b, &pair->row, 4);
    monitor_table_text(b->table, "SOURCE", 2, monitor_source_names[pair->source]);
}

/* A pod's UID is long, and its start tells it from the others of a host. */
static void add_short_workload(struct builder *b, const struct monitor_workload *workload)
{
    char pod[16] = "";

    if (*workload->pod)
        snprintf(pod, sizeof(pod), "pod:%.8s", workload->pod);
    if (b->snapshot->jobs.count)
        monitor_table_text(b->table, "JOB", 3, *workload->job ? workload->job : pod);
}

static void job_line(struct builder *b, const void *item)
{
    const struct monitor_job *job = item;

    monitor_table_text(b->table, "JOB", 0, job->owner.workload.job);
    monitor_table_text(b->table, "POD", 0, job->owner.workload.pod);
    add_integer(b, "UID", 6, job->uid < 0 ? NAN : (double)job->uid);
    monitor_table_text(b->table, "DEVICE", 1, job->owner.device);
    add_integer(b, "PROCESSES", 2, job->processes);
    add_integer(b, "COUNTED", 4, job->counted);
    add_integer(b, "QPS", 2, job->qps);
    add_traffic(b, &job->row, false);
    add_work(b, &job->row);
    add_history(b, &job->row, 4);
}

static void process_line(struct builder *b, const void *item)
{
    const struct monitor_process *process = item;

    add_owner(b, &process->owner, 0);
    add_integer(b, "UID", 6, process->uid < 0 ? NAN : (double)process->uid);
    add_short_workload(b, &process->owner.workload);
    monitor_table_text(b->table, "DEVICE", 2, process->owner.device);
    add_integer(b, "QPS", 1, process->qps);
    add_traffic(b, &process->row, false);
    add_work(b, &process->row);
    add_recovery(b, &process->row);
    add_history(b, &process->row, 1);
}

static void qp_line(struct builder *b, const void *item)
{
    const struct monitor_qp *qp = item;

    monitor_table_text(b->table, "DEVICE", 6, qp->owner.device);
    add_qp_number(b, "QP", 0, qp->number, true);
    monitor_table_text(b->table, "TYPE", 2, qp->type);
    monitor_table_text(b->table, "STATE", 1, qp->state)->alarm = !strcmp(qp->state, "ERR");
    add_owner(b, &qp->owner, 3);
    monitor_table_text(b->table, "PEER", 0, qp->peer);
    add_qp_number(b, "PEER-QP", 6, qp->peer_qp, qp->peer_qp);
    monitor_table_text(b->table, "LINK", 6,
                       *qp->link || !qp->traced ? qp->link
                       : qp->unseen             ? "unseen"
                                                : "traced");
    add_traffic(b, &qp->row, false);
    add_work(b, &qp->row);
    add_recovery(b, &qp->row);
    add_history(b, &qp->row, 2);
}

static void endpoint_line(struct builder *b, const void *item)
{
    const struct monitor_endpoint *endpoint = item;

    monitor_table_text(b->table, "DEVICE", 3, endpoint->owner.device);
    monitor_table_text(b->table, "PROTO", 2, endpoint->protocol);
    monitor_table_text(b->table, "LOCAL", 0, endpoint->local);
    monitor_table_text(b->table, "PEER", 0, endpoint->peer);
    monitor_table_text(b->table, "STATE", 0, endpoint->state);
    add_qp_number(b, "QP", 2, endpoint->qp, endpoint->qp);
    add_owner(b, &endpoint->owner, 1);
}

static bool same_owner(const struct monitor_owner *a, const struct monitor_owner *b)
{
    return a->pid == b->pid && !strcmp(a->device, b->device) &&
           (a->pid || !strcmp(a->command, b->command));
}

static bool same_job(const struct monitor_owner *a, const struct monitor_owner *b)
{
    return !strcmp(a->device, b->device) && !strcmp(a->workload.job, b->workload.job) &&
           !strcmp(a->workload.pod, b->workload.pod);
}

static bool in_scope(const void *item, enum monitor_view view, const struct monitor_scope *scope)
{
    const struct monitor_row *row = item;

    if (view == MONITOR_VIEW_PAIRS) {
        const struct monitor_flow *pair = item;
        return !scope->host || !strcmp(pair->src, scope->host->name) ||
               !strcmp(pair->dst, scope->host->name);
    }
    if (!monitor_row_shown(row) || (scope->host && row->host && row->host != scope->host))
        return false;
    if (view == MONITOR_VIEW_PROCESSES && scope->job)
        return same_job(&((const struct monitor_process *)item)->owner, scope->job);
    return view != MONITOR_VIEW_QPS || !scope->process ||
           same_owner(&((const struct monitor_qp *)item)->owner, scope->process);
}

void monitor_view_build(struct monitor_table *table, enum monitor_view view,
                        const struct monitor_snapshot *snapshot, const struct monitor_scope *scope)
{
    const struct {
        const struct monitor_rows *rows;
        void (*fill)(struct builder *, const void *);
    } views[MONITOR_VIEWS] = {
        {&snapshot->suspects, suspect_line},   {&snapshot->hosts, host_line},
        {&snapshot->ports, port_line},         {&snapshot->pairs, pair_line},
        {&snapshot->processes, process_line},  {&snapshot->qps, qp_line},
        {&snapshot->endpoints, endpoint_line}, {&snapshot->jobs, job_line},
    };
    struct builder builder = {table, snapshot, scope, false, false};

    monitor_each (struct monitor_row, row, views[view].rows) {
        builder.any_work |= row->work != NULL;
        builder.any_wire_bytes |= row->total[MONITOR_tx_bytes] != MONITOR_UNKNOWN;
    }
    monitor_each (struct monitor_row, row, views[view].rows) {
        if (in_scope(row, view, scope)) {
            monitor_table_add_line(table, row);
            views[view].fill(&builder, row);
        }
    }
}

char *monitor_view_trouble(const struct monitor_snapshot *snapshot, const struct monitor_row *row)
{
    char text[MONITOR_COUNTERS * 64] = "";
    size_t length = 0;

    for (int i = 0; i < MONITOR_COUNTERS; i++) {
        double value = value_of(snapshot, row, i);

        if (monitor_counters[i].kind != MONITOR_TRAFFIC && i != MONITOR_errors && value > 0)
            length += snprintf(text + length, sizeof(text) - length, "%s%s %s", length ? ", " : "",
                               monitor_counters[i].key,
                               monitor_quantity(value, snapshot->seconds ? "/s" : "").text);
    }
    return monitor_format("%s", text);
}

/* Below the ports: which errors they have, and which of their counters no longer count. */
static void print_port_notes(const struct monitor_table *table,
                             const struct monitor_snapshot *snapshot, FILE *out)
{
    int label_cells = strcmp(table->columns[0].title, "HOST") ? 1 : 2;

    for (const struct monitor_line *line = table->lines; line < table->lines + table->count;
         line++) {
        const struct monitor_port *port = (const void *)line->row;
        char *trouble = monitor_view_trouble(snapshot, line->row);
        char *label =
            monitor_format("%s%s%s", label_cells == 2 ? line->cells[0].text : "",
                           label_cells == 2 ? " " : "", line->cells[label_cells - 1].text);

        if (*trouble)
            fprintf(out, "  %s: %s\n", label, trouble);
        for (int i = 0; i < MONITOR_COUNTERS; i++)
            if (port->stuck >> i & 1)
                fprintf(out, "  %s: %s is stuck at its maximum\n", label, monitor_counters[i].key);
        free(trouble);
        free(label);
    }
}

static bool shows_payload(const struct monitor_table *table)
{
    for (size_t i = 0; i < table->count; i++)
        if (table->lines[i].row->work &&
            table->lines[i].row->total[MONITOR_tx_bytes] == MONITOR_UNKNOWN)
            return true;
    return false;
}

static void print_unseen(const struct monitor_snapshot *snapshot, FILE *out)
{
    char printable[2048];

    if (!snapshot->unseen_count)
        return;
    fputs("Not seen\n", out);
    for (unsigned i = 0; i < snapshot->unseen_count; i++)
        fprintf(out, "  %s\n",
                util_text_printable(printable, sizeof(printable), snapshot->unseen[i],
                                    strlen(snapshot->unseen[i])));
    fputc('\n', out);
}

bool monitor_view_print(enum monitor_view view, const struct monitor_snapshot *snapshot, FILE *out)
{
    struct monitor_table table = {0};

    monitor_view_build(&table, view, snapshot, &(struct monitor_scope){0});
    bool any = table.count;
    if (any) {
        fprintf(out, "%s\n", monitor_view_names[view]);
        monitor_table_print(&table, out);
        if (view == MONITOR_VIEW_PORTS)
            print_port_notes(&table, snapshot, out);
        else if (view == MONITOR_VIEW_QPS && shows_payload(&table))
            fputs(
                "  Traced programs on adapters: payload bytes, without peers' Writes and Reads.\n",
                out);
        fputc('\n', out);
    }
    if (view == MONITOR_VIEW_SUSPECTS)
        print_unseen(snapshot, out);
    monitor_table_clear(&table);
    return any;
}
