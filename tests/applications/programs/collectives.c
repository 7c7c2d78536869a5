/*
 * usage: collectives FILE
 *
 * Checks collectives and one-sided operations, says so, and keeps its QPs until FILE exists.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    COUNT = 1 << 16,
    MAX_RANKS = 8,
};

static long out[MAX_RANKS * COUNT], in[MAX_RANKS * COUNT];
static int rank, size;

static long value(int from, int to, int index)
{
    return (from * 1000003L + to) * 1000003L + index;
}

static void expect(const char *what, long got, long wanted)
{
    if (got == wanted)
        return;
    fprintf(stderr, "rank %d: %s gave %ld, not %ld\n", rank, what, got, wanted);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void collectives(int count)
{
    for (int i = 0; i < size * count; i++)
        out[i] = value(rank, i / count, i % count);
    MPI_Alltoall(out, count, MPI_LONG, in, count, MPI_LONG, MPI_COMM_WORLD);
    for (int i = 0; i < size * count; i++)
        expect("MPI_Alltoall", in[i], value(i / count, rank, i % count));
    MPI_Allgather(out, count, MPI_LONG, in, count, MPI_LONG, MPI_COMM_WORLD);
    for (int i = 0; i < size * count; i++)
        expect("MPI_Allgather", in[i], value(i / count, 0, i % count));
    MPI_Allreduce(out, in, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < count; i++)
        expect("MPI_Allreduce", in[i], value(size * (size - 1) / 2, 0, size * i));
    MPI_Bcast(out, count, MPI_LONG, size - 1, MPI_COMM_WORLD);
    for (int i = 0; i < count; i++)
        expect("MPI_Bcast", out[i], value(size - 1, 0, i));
}

static void one_sided(void)
{
    static long window_memory[COUNT + 1];
    int peer = (rank + size / 2) % size;
    long one = 1, ticket, tickets;
    MPI_Win window;

    MPI_Win_create(window_memory, sizeof(window_memory), sizeof(long), MPI_INFO_NULL,
                   MPI_COMM_WORLD, &window);
    for (int i = 0; i < COUNT; i++)
        out[i] = value(rank, peer, i);
    MPI_Win_fence(0, window);
    MPI_Put(out, COUNT, MPI_LONG, peer, 0, COUNT, MPI_LONG, window);
    MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, COUNT, MPI_SUM, window);
    MPI_Win_fence(0, window);
    MPI_Get(in, COUNT, MPI_LONG, peer, 0, COUNT, MPI_LONG, window);
    MPI_Win_fence(0, window);
    for (int i = 0; i < COUNT; i++) {
        expect("MPI_Put", window_memory[i], value(peer, rank, i));
        expect("MPI_Get", in[i], out[i]);
    }
    ticket = 1L << ticket;
    MPI_Allreduce(&ticket, &tickets, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    expect("MPI_Fetch_and_op", tickets, (1L << size) - 1);
    MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    expect("the usage", argc == 2 && size <= MAX_RANKS && size % 2 == 0, 1);
    for (int count = 1; count <= COUNT; count *= 16)
        collectives(count);
    one_sided();
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        printf("%d ranks verified\n", size);
        fflush(stdout);
    }
    for (int i = 0; i < 6000 && access(argv[1], F_OK); i++)
        usleep(20000);
    return MPI_Finalize();
}
