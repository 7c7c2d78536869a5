/*
 * What each rule's example includes. One source gives two programs:
 *
 *     cc -g NAME.c -o NAME -lrdmacm -libverbs                   has the mistake
 *     cc -g NAME.c -o NAME-mended -lrdmacm -libverbs -DMENDED   has not
 *
 * A comment that says "reported" marks each line that the report of `verbena check` names.
 */
#pragma once

#include "start.h"

#ifndef MENDED
#define MENDED 0
#endif

static void example(void);

int main(int argc, char **argv)
{
    (void)argc;
    return start(example, argv + 1);
}
