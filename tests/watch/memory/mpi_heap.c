/* Two ranks swap messages from the top of the heap, which shrinks under the cached regions. */
#include <malloc.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    SIZE = 4 << 20,
    ROUNDS = 12,
};

int main(int argc, char **argv)
{
    int rank;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    mallopt(M_MMAP_THRESHOLD, 4 * SIZE);
    for (int i = 1; i <= ROUNDS; i++) {
        /* The library's own blocks need room below ours. */
        void *volatile room = malloc(SIZE / 2);
        char *out = calloc(2, SIZE), *in = out + SIZE;

        free(room);
        memset(out, i, SIZE);
        MPI_Sendrecv(out, SIZE, MPI_BYTE, !rank, 0, in, SIZE, MPI_BYTE, !rank, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        if (memcmp(out, in, SIZE) != 0)
            abort();
        free(out);
    }
    printf("rank %d verified\n", rank);
    return MPI_Finalize();
}
