/* hold_qps COUNT [SECONDS]: creates QPs, prints "ready", and holds them (ten minutes at most). */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context = devices && devices[0] ? ibv_open_device(devices[0]) : NULL;

    if (argc < 2 || !context)
        return 1;
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 16, NULL, NULL, 0);
    for (long i = strtol(argv[1], NULL, 10); i > 0; i--) {
        struct ibv_qp_init_attr attributes = {
            .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
        if (!ibv_create_qp(pd, &attributes)) {
            perror("ibv_create_qp");
            return 1;
        }
    }
    puts("ready");
    fflush(stdout);
    sleep(argc > 2 ? strtol(argv[2], NULL, 10) : 600);
    _exit(0);
}
