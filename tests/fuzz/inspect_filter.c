/* uses: inspect */
/* The text of a filter. libpcap's part is not compiled, since that would look names up. */
#include "inspect/filter.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = memcpy(util_allocate(size + 1), data, size);
    struct inspect_problem problem = {0};
    struct inspect_filter *filter = inspect_filter_parse(&text, 1, &problem);

    if (!filter && (!problem.usage || !problem.text[0]))
        abort();
    inspect_filter_free(filter);
    free(text);
    return 0;
}
