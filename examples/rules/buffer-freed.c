/* Gives up waiting for a message, and frees the buffer into which it may still come. */
#include "example.h"

static void example(void)
{
    struct pair pair = {0};
    struct end *end = &pair.b;

    connect_pair(&pair);
    char *reply = malloc(256);
    check(reply, "malloc");
    struct ibv_mr *mr = register_memory(end, reply, 256);

    post_receive(end, bytes(mr, 0, 256)); /* reported */
    if (MENDED)
        destroy_qp(end);
    free(reply); /* reported */

    check_verb(ibv_dereg_mr(mr), "ibv_dereg_mr");
    close_pair(&pair);
}
