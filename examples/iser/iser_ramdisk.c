/*
 * A target with a store of its own: 64 MiB of memory.
 *
 *   cc iser_ramdisk.c $(pkg-config --cflags --libs verbena-iser) -o iser_ramdisk
 *   verbena run -- ./iser_ramdisk 127.0.0.1:3260
 */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <verbena/iser.h>

static char memory[64 << 20];
static struct verbena_iser_target *target;

static int ram_read(void *context, void *data, size_t length, uint64_t offset)
{
    memcpy(data, (char *)context + offset, length);
    return 0;
}

static int ram_write(void *context, const void *data, size_t length, uint64_t offset)
{
    memcpy((char *)context + offset, data, length);
    return 0;
}

static void stop(int number)
{
    (void)number;
    verbena_iser_target_stop(target);
}

int main(int argc, char **argv)
{
    /* Memory never waits, so the same function serves as the quick read. */
    struct verbena_iser_store store = {.read = ram_read, .try_read = ram_read, .write = ram_write};

    target = verbena_iser_target_new("iqn.2026-01.com.example:ram");
    if (!target) {
        perror("verbena_iser_target_new");
        return 1;
    }
    int result =
        verbena_iser_target_add_store(target, &store, sizeof(store), memory, sizeof(memory), 512);
    if (result >= 0)
        result = verbena_iser_target_listen(target, argc > 1 ? argv[1] : "127.0.0.1", NULL);
    if (result >= 0) {
        sigaction(SIGINT, &(struct sigaction){.sa_handler = stop}, NULL);
        sigaction(SIGTERM, &(struct sigaction){.sa_handler = stop}, NULL);
        fprintf(stderr, "listening on port %d\n", result);
        result = verbena_iser_target_run(target);
    }
    if (result < 0)
        fprintf(stderr, "%s\n", verbena_iser_target_error(target));
    verbena_iser_target_free(target);
    return result < 0;
}
