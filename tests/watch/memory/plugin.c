/* Two libraries whose code is the same, and whose lines differ. */
#ifdef IS_first
static void in_first(void (*function)(void *), void *argument)
{
    function(argument);
}
#define INNER in_first
#else
static void in_other(void (*function)(void *), void *argument)
{
    function(argument);
}
#define INNER in_other
#endif

void call_back(void (*function)(void *), void *argument)
{
    INNER(function, argument);
}
