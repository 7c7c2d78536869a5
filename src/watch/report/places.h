/* What one file's debugging information says about an address. */
#pragma once

#include <elfutils/libdwfl.h>

struct report_place {
    const char *function; /* as the linker knows it, so perhaps mangled */
    const char *directory, *file;
    int line;
};

/*
 * Writes at least one place and at most `most`, the innermost first, and returns their number.
 * What is not known is NULL or 0. The texts last as long as the module.
 */
unsigned report_places(Dwfl_Module *module, Dwarf_Addr address, struct report_place *places,
                       unsigned most);
