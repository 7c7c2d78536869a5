#include "watch/report/places.h"

#include <dwarf.h>
#include <string.h>

#include "common/util/base.h"

enum {
    DEEPEST = 64
};

/* The function at an address, and then those that are inlined there. */
struct scopes {
    Dwarf_Die dies[DEEPEST];
    unsigned count;
};

/* Clang writes no table of the units' addresses, which dwarf_addrdie needs. */
static bool find_unit(Dwarf *dwarf, Dwarf_Addr address, Dwarf_Die *unit)
{
    if (dwarf_addrdie(dwarf, address, unit) && dwarf_haspc(unit, address) > 0)
        return true;
    for (Dwarf_CU *at = NULL; !dwarf_get_units(dwarf, at, &at, NULL, NULL, unit, NULL);)
        if (dwarf_haspc(unit, address) > 0)
            return true;
    return false;
}

/* Unlike dwarf_getscopes, this looks inside namespaces and classes, and works after LTO. */
/* NOLINTNEXTLINE(misc-no-recursion): bounded by DEEPEST */
static bool find_scopes(Dwarf_Die *parent, Dwarf_Addr address, struct scopes *scopes,
                        unsigned depth)
{
    Dwarf_Die die;

    if (depth == DEEPEST || dwarf_child(parent, &die))
        return false;
    do {
        int tag = dwarf_tag(&die);

        if ((tag == DW_TAG_subprogram || tag == DW_TAG_inlined_subroutine) &&
            dwarf_haspc(&die, address) > 0) {
            scopes->dies[scopes->count++] = die;
            find_scopes(&die, address, scopes, depth + 1);
            return true;
        }
        if (tag != DW_TAG_inlined_subroutine && find_scopes(&die, address, scopes, depth + 1))
            return true;
    } while (!dwarf_siblingof(&die, &die));
    return false;
}

static const char *text_of(Dwarf_Die *die, unsigned name)
{
    Dwarf_Attribute attribute;

    return dwarf_formstring(dwarf_attr_integrate(die, name, &attribute));
}

static Dwarf_Word number_of(Dwarf_Die *die, unsigned name)
{
    Dwarf_Attribute attribute;
    Dwarf_Word value;

    return dwarf_formudata(dwarf_attr(die, name, &attribute), &value) ? 0 : value;
}

/* In a stripped file, the nearest symbol before an address is some other function's. */
static const char *symbol_at(Dwfl_Module *module, Dwarf_Addr address)
{
    GElf_Off offset;
    GElf_Sym symbol;
    const char *name = dwfl_module_addrinfo(module, address, &offset, &symbol, NULL, NULL, NULL);

    return name && offset < symbol.st_size ? name : NULL;
}

/* GCC gives a C++ function that is local to its file only its bare name. Its symbol says more. */
static const char *name_of(Dwarf_Die *die, const char *symbol)
{
    const char *linked = text_of(die, DW_AT_linkage_name) ?: text_of(die, DW_AT_MIPS_linkage_name);

    if (!linked && symbol && !strncmp(symbol, "_Z", 2))
        return symbol;
    return linked ?: text_of(die, DW_AT_name) ?: symbol;
}

unsigned report_places(Dwfl_Module *module, Dwarf_Addr address, struct report_place *places,
                       unsigned most)
{
    struct report_place place = {.function = symbol_at(module, address)};
    const char *symbol = place.function;
    struct scopes scopes = {.count = 0};
    Dwarf_Addr bias;
    Dwarf *dwarf = dwfl_module_getdwarf(module, &bias);
    Dwarf_Die unit, split;
    Dwarf_Files *files = NULL;
    unsigned count = 0;
    uint8_t kind;

    if (dwarf && find_unit(dwarf, address - bias, &unit)) {
        Dwarf_Line *line = dwarf_getsrc_die(&unit, address - bias);

        place.directory = text_of(&unit, DW_AT_comp_dir);
        if (line && !dwarf_lineno(line, &place.line))
            place.file = dwarf_linesrc(line, NULL, NULL);
        dwarf_getsrcfiles(&unit, &files, NULL);
        if (!dwarf_cu_info(unit.cu, NULL, &kind, NULL, &split, NULL, NULL, NULL) &&
            kind == DW_UT_skeleton && split.addr)
            unit = split;
        find_scopes(&unit, address - bias, &scopes, 0);
    }
    for (; scopes.count > 1 && count + 1 < most; scopes.count--) {
        Dwarf_Die *inlined = &scopes.dies[scopes.count - 1];

        place.function = name_of(inlined, NULL);
        places[count++] = place;
        place.file = dwarf_filesrc(files, number_of(inlined, DW_AT_call_file), NULL, NULL);
        place.line = (int)number_of(inlined, DW_AT_call_line);
    }
    if (scopes.count)
        place.function = name_of(&scopes.dies[scopes.count - 1], scopes.count > 1 ? NULL : symbol);
    places[count++] = place;
    return count;
}
