/* The host's addresses, kernel and limits. */
#include <errno.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <netinet/udp.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "cli/doctor/doctor.h"
#include "common/host/host.h"

enum {
    GOOD_BUFFER = 4 << 20,
    GOOD_FILES = 1024,
    SEGMENT = 1024,
};

static bool loopback_is_down(void)
{
    struct ifreq request = {.ifr_name = "lo"};
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool down = !ioctl(fd, SIOCGIFFLAGS, &request) && !(request.ifr_flags & IFF_UP);

    close(fd);
    return down;
}

static const struct host_address *main_address(const struct doctor *doctor)
{
    const struct in6_addr *wanted = config_address(doctor->config);
    int index = wanted ? host_list_index(host_whole(), wanted) : -1;

    return host_list_at(host_whole(), (unsigned)index) ?: host_list_main(host_whole());
}

static void check_address(struct doctor *doctor)
{
    const struct in6_addr *wanted = config_address(doctor->config);

    if (wanted && !host_is_local(wanted)) {
        doctor_say(doctor, DOCTOR_PROBLEM, "address",
                   "give one that 'ip address' lists, or leave --address out",
                   "no interface that is up has the address %s", util_address_text(wanted).text);
        return;
    }
    const struct host_address *own = main_address(doctor);
    if (loopback_is_down())
        doctor_say(doctor, DOCTOR_PROBLEM, "address", "ip link set lo up",
                   "loopback is down, so this host cannot reach its own address, %s",
                   util_address_text(&own->address).text);
    else
        doctor_say(doctor, DOCTOR_OK, "address", NULL, "%s on %s, MTU %u, RoCE path MTU %u",
                   util_address_text(&own->address).text, own->interface, own->mtu,
                   host_path_mtu(own));
}

static int granted(int fd, int option)
{
    int size = GOOD_BUFFER;
    socklen_t length = sizeof(size);

    setsockopt(fd, SOL_SOCKET, option, &size, length);
    /* The kernel doubles it, for its own overhead. */
    return getsockopt(fd, SOL_SOCKET, option, &size, &length) ? 0 : size / 2;
}

static void check_buffers(struct doctor *doctor, int fd)
{
    int receive = granted(fd, SO_RCVBUF), send = granted(fd, SO_SNDBUF);

    if (receive >= GOOD_BUFFER && send >= GOOD_BUFFER)
        doctor_say(doctor, DOCTOR_OK, "buffers", NULL, "socket buffers may hold %d MiB or more",
                   GOOD_BUFFER >> 20);
    else
        doctor_say(doctor, DOCTOR_WARNING, "buffers",
                   "as root, outside any container: "
                   "sysctl -w net.core.rmem_max=8388608 net.core.wmem_max=8388608",
                   "socket buffers hold at most %d KiB in and %d KiB out, which slows real packets "
                   "when many send to one",
                   receive >> 10, send >> 10);
}

static bool lacks_checksum_offload(int fd, const char *interface)
{
    struct ethtool_value value = {.cmd = ETHTOOL_GTXCSUM};
    struct ifreq request = {.ifr_data = (void *)&value};

    memcpy(request.ifr_name, interface, IF_NAMESIZE);
    return !ioctl(fd, SIOCETHTOOL, &request) && !value.data;
}

static void check_batching(struct doctor *doctor, int fd)
{
    const char *interface = main_address(doctor)->interface;
    char remedy[64];

    snprintf(remedy, sizeof(remedy), "as root: ethtool -K %s tx on", interface);
    if (doctor->config->no_batching)
        doctor_say(doctor, DOCTOR_WARNING, "batching", "drop --no-batching and VERBENA_NO_BATCHING",
                   "batching is turned off, so real packets are several times slower");
    else if (setsockopt(fd, SOL_UDP, UDP_SEGMENT, &(int){SEGMENT}, sizeof(int)) ||
             setsockopt(fd, SOL_UDP, UDP_GRO, &(int){1}, sizeof(int)))
        doctor_say(doctor, DOCTOR_WARNING, "batching",
                   "use Linux 5.0 or later, outside a sandbox such as gVisor, or --transport iwarp",
                   "the kernel refuses UDP_SEGMENT or UDP_GRO (%s), so real packets are several "
                   "times slower",
                   strerror(errno));
    else if (lacks_checksum_offload(fd, interface))
        doctor_say(doctor, DOCTOR_WARNING, "batching", remedy,
                   "%s has no transmit checksum offload, without which older kernels refuse "
                   "batches: packets to other hosts may be several times slower",
                   interface);
    else
        doctor_say(doctor, DOCTOR_OK, "batching", NULL, "the kernel has UDP_SEGMENT and UDP_GRO");
}

static void check_files(struct doctor *doctor)
{
    struct rlimit files;

    getrlimit(RLIMIT_NOFILE, &files);
    if (files.rlim_max >= GOOD_FILES)
        doctor_say(doctor, DOCTOR_OK, "files", NULL, "a process may open %llu files",
                   (unsigned long long)files.rlim_cur);
    else
        doctor_say(doctor, DOCTOR_WARNING, "files",
                   "raise the hard limit to 1024 or more (ulimit -Hn; docker's --ulimit nofile)",
                   "a process may open only %llu files; RoCE's broker needs about 270, and one "
                   "more for each program",
                   (unsigned long long)files.rlim_max);
}

void doctor_check_host(struct doctor *doctor)
{
    check_address(doctor);
    check_files(doctor);
    if (doctor->config->transport != CONFIG_ROCE)
        return;
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0) {
        doctor_say(doctor, DOCTOR_PROBLEM, "sockets", "allow them, or use --transport iwarp",
                   "cannot make a UDP socket: %s", strerror(errno));
        return;
    }
    check_buffers(doctor, fd);
    check_batching(doctor, fd);
    close(fd);
}
