#include <arpa/inet.h>
#include <verbena/wire/route.h>

const char *verbena_address_format(char *out, const struct in6_addr *address)
{
    if (IN6_IS_ADDR_V4MAPPED(address))
        return inet_ntop(AF_INET, &address->s6_addr[12], out, VERBENA_ADDRESS_TEXT_SIZE);
    return inet_ntop(AF_INET6, address, out, VERBENA_ADDRESS_TEXT_SIZE);
}
