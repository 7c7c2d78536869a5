/* Calls back from a function whose name the build gives. */
static void INNER(void (*function)(void *), void *argument)
{
    function(argument);
}

void call_back(void (*function)(void *), void *argument)
{
    INNER(function, argument);
}
