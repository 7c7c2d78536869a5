/*
 * Prints the InfiniBand and RoCE packets of a capture.
 *
 *     cc read_capture.c $(pkg-config --cflags --libs verbena-wire libpcap)
 */
#include <pcap/pcap.h>
#include <stdio.h>
#include <verbena/wire.h>

int main(int argc, char **argv)
{
    char error[PCAP_ERRBUF_SIZE] = "usage: read_capture FILE";
    pcap_t *pcap = argc == 2 ? pcap_open_offline(argv[1], error) : NULL;
    struct pcap_pkthdr *header;
    const unsigned char *bytes;

    if (!pcap) {
        fprintf(stderr, "%s\n", error);
        return 1;
    }
    for (unsigned number = 1; pcap_next_ex(pcap, &header, &bytes) == 1; number++) {
        struct verbena_frame frame;
        struct verbena_packet packet;

        verbena_frame_parse(&frame, pcap_datalink(pcap), bytes, header->caplen, header->len);
        while (verbena_frame_next(&frame, &packet)) {
            const char *name = packet.ib.headers ? verbena_opcodes[packet.ib.opcode].name : NULL;
            char from[VERBENA_ADDRESS_TEXT_SIZE], to[VERBENA_ADDRESS_TEXT_SIZE];

            printf("%u %s > %s %s qp 0x%06x psn %u%s\n", number,
                   verbena_address_format(from, &frame.route.source),
                   verbena_address_format(to, &frame.route.destination), name ? name : "?",
                   packet.ib.dest_qp, packet.ib.psn,
                   packet.icrc == VERBENA_CHECK_BAD ? " bad ICRC" : "");
        }
    }
    pcap_close(pcap);
    return 0;
}
