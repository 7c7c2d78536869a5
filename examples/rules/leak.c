/* A CQ for each job, which nobody destroys. */
/* tested as: warning */
#include "example.h"

static void example(void)
{
    struct pair pair = {0};

    connect_pair(&pair);
    for (int job = 0; job < 3; job++) {
        struct ibv_cq *cq = ibv_create_cq(pair.a.context, 16, NULL, NULL, 0); /* reported */

        check(cq, "ibv_create_cq");
        if (MENDED)
            check_verb(ibv_destroy_cq(cq), "ibv_destroy_cq");
    }
    close_pair(&pair);
}
