/* The access flags that the initiator registers memory with. Usage: iser_rights URL read|write */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <verbena/iser.h>

#define SIZE 65536

struct ibv_pd;
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                                unsigned access);

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                                unsigned access)
{
    __typeof__(ibv_reg_mr_iova2) *real =
        (__typeof__(ibv_reg_mr_iova2) *)dlsym(RTLD_NEXT, "ibv_reg_mr_iova2");

    if (length == SIZE)
        printf("%u\n", access);
    return real(pd, address, length, iova, access);
}

int main(int argc, char **argv)
{
    static char memory[2][SIZE];
    struct verbena_iser_session *session = verbena_iser_session_new();
    int error = argc != 3 || verbena_iser_login(session, argv[1]) ||
                verbena_iser_register(session, memory[0], SIZE);

    /* Once in place, and once through a bounce buffer. */
    for (int i = 0; i < 2 && !error; i++)
        error = strcmp(argv[2], "read") ? verbena_iser_write(session, 0, memory[i], SIZE, 0)
                                        : verbena_iser_read(session, 0, memory[i], SIZE, 0);
    verbena_iser_session_free(session);
    return error != 0;
}
