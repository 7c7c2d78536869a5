/* Each rank sends large messages to the next, and the first says how much all have sent. */
#include <mpi.h>
#include <stdio.h>

enum {
    SIZE = 1 << 20,
    ROUNDS = 16,
};

int main(int argc, char **argv)
{
    static char out[SIZE], in[SIZE];
    int rank, ranks;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int i = 0; i < ROUNDS; i++)
        MPI_Sendrecv(out, SIZE, MPI_BYTE, (rank + 1) % ranks, 0, in, SIZE, MPI_BYTE,
                     (rank + ranks - 1) % ranks, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (!rank)
        printf("sent %d messages, %ld bytes\n", ranks * ROUNDS, (long)ranks * ROUNDS * SIZE);
    return MPI_Finalize();
}
