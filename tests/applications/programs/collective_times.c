/*
 * collective_times (alltoall | allreduce) BYTES: repeats the collective for about a second, checks
 * its last result, and prints the mean time in microseconds. BYTES is what goes to each rank.
 */
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    ROUNDS = 50 /* between two looks at the clock */
};

struct job {
    bool alltoall;
    int rank, ranks, count;
    int *out, *in;
};

static double seconds_each(const struct job *job, double duration)
{
    double start = MPI_Wtime(), elapsed = 0;
    long rounds = 0;

    for (; elapsed < duration; rounds += ROUNDS) {
        for (int i = 0; i < ROUNDS; i++)
            if (job->alltoall)
                MPI_Alltoall(job->out, job->count, MPI_INT, job->in, job->count, MPI_INT,
                             MPI_COMM_WORLD);
            else
                MPI_Allreduce(job->out, job->in, job->count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        elapsed = MPI_Wtime() - start;
        MPI_Bcast(&elapsed, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    }
    return elapsed / (double)rounds;
}

/* Element i of each rank's output is i plus that rank. */
static bool is_right(const struct job *job)
{
    for (int i = 0; i < job->count * (job->alltoall ? job->ranks : 1); i++)
        if (job->in[i] != (job->alltoall ? job->rank * job->count + i % job->count + i / job->count
                                         : i * job->ranks + job->ranks * (job->ranks - 1) / 2))
            return false;
    return true;
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    struct job job = {.alltoall = strcmp(argv[1], "alltoall") == 0,
                      .count = (int)(strtoul(argv[2], NULL, 0) / sizeof(int))};

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &job.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &job.ranks);
    size_t total = (size_t)job.count * (size_t)job.ranks;

    job.out = calloc(2 * total, sizeof(int));
    if (!job.out)
        return 1;
    job.in = job.out + total;
    for (size_t i = 0; i < total; i++)
        job.out[i] = (int)i + job.rank;
    seconds_each(&job, 0.2);
    double seconds = seconds_each(&job, 1);
    bool right = is_right(&job);

    if (job.rank == 0)
        printf("%.3f us\n", seconds * 1e6);
    free(job.out);
    MPI_Finalize();
    return !right;
}
