/*
 * An initiator: describes a disk, and prints the start of its first block.
 *
 *   cc iser_read.c $(pkg-config --cflags --libs verbena-iser) -o iser_read
 *   verbena run -- ./iser_read iser://127.0.0.1/iqn.2026-01.com.example:ram/0
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <verbena/iser.h>

static int show(struct verbena_iser_session *session, const char *url)
{
    struct verbena_iser_lun_info info;
    int lun = verbena_iser_login(session, url);

    if (lun < 0 || verbena_iser_lun_info(session, lun, &info, sizeof(info)))
        return -1;
    printf("%s %s, %" PRIu64 " bytes\n", info.vendor, info.product, info.size);

    uint8_t *block = malloc(info.block_size);
    int error = verbena_iser_read(session, lun, block, info.block_size, 0);
    for (int i = 0; !error && i < 16; i++)
        printf("%02x%c", block[i], i < 15 ? ' ' : '\n');
    free(block);
    return error ? error : verbena_iser_logout(session);
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: %s URL\n", argv[0]);
        return 2;
    }
    struct verbena_iser_session *session = verbena_iser_session_new();
    if (!session) {
        perror("verbena_iser_session_new");
        return 1;
    }
    int error = show(session, argv[1]);
    if (error)
        fprintf(stderr, "%s\n", verbena_iser_error(session));
    verbena_iser_session_free(session);
    return error != 0;
}
