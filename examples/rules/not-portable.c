/* A QP that asks for as much inline data as the adapter on the author's desk gave. */
/* tested as: warning */
#include "example.h"

static void example(void)
{
    struct pair pair = {.a.inline_size = MENDED ? 64 : 220};

    connect_pair(&pair); /* reported */
    close_pair(&pair);
}
