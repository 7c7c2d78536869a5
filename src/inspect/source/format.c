/* Tells a file's format. */
#include "inspect/source/format.h"

#include <ctype.h>
#include <stdio.h>

#define MAGIC(text) text, sizeof(text) - 1
#define EDITCAP "convert it with `editcap -F pcapng FILE out.pcapng`"

static const struct {
    const char *magic; /* or with no size, how the file's name ends */
    size_t size;
    const char *what;
    const char *cure; /* with FILE for its name */
} others[] = {
    {MAGIC("GMBU"), "a Microsoft Network Monitor capture", EDITCAP},
    {MAGIC("RTSS"), "a Microsoft Network Monitor capture", EDITCAP},
    {MAGIC("snoop\0\0\0"), "a snoop capture", EDITCAP},
    {MAGIC("XCP\0"), "a NetXRay or Sniffer capture", EDITCAP},
    {MAGIC("TRSNIFF data"), "a Sniffer capture", EDITCAP},
    {MAGIC("\177ver"), "an OmniPeek capture", EDITCAP},
    {MAGIC("iptrace "), "an AIX iptrace capture", EDITCAP},
    {MAGIC("ObserverPktBuffer"), "an Observer capture", EDITCAP},
    {MAGIC("\5VNF"), "a Visual Networks capture", EDITCAP},
    {MAGIC("\xaa\xaa\xaa\xaa"), "a 5View capture", EDITCAP},
    {MAGIC("7z\xbc\xaf"), "a 7-Zip archive", "unpack it with `7z x FILE`"},
    {MAGIC("Rar!"), "a RAR archive", "unpack it with `unrar x FILE`"},
    {MAGIC("\xff\xfe"), "UTF-16 text, as PowerShell's > writes",
     "capture again, with the capturing program's -w option"},
    {".erf", 0, "an Endace ERF capture", EDITCAP},
    {".etl", 0, "a Windows event trace", "convert it on Windows with `pktmon etl2pcap FILE`"},
};

const struct inspect_format *inspect_format_of(const uint8_t *magic)
{
    if (!memcmp(magic, "\n\r\r\n", 4))
        return &inspect_pcapng_format;
    return inspect_is_pcap(magic) ? &inspect_pcap_format : NULL;
}

static bool refuse(const char *name, const char *what, const char *cure,
                   struct inspect_problem *problem)
{
    const char *file = strstr(cure, "FILE"), *word = name;

    for (const char *at = name; *at; at++) /* the command must be safe to paste */
        if (*name == '-' || !(isalnum((unsigned char)*at) || strchr("/._-+", *at)))
            word = "FILE";
    if (!file)
        return inspect_fail(problem, "%s is %s: %s", name, what, cure);
    return inspect_fail(problem, "%s is %s: %.*s%s%s", name, what, (int)(file - cure), cure, word,
                        file + strlen("FILE"));
}

bool inspect_refuse_format(const char *name, const uint8_t *bytes, size_t count,
                           struct inspect_problem *problem)
{
    const char *suffix = strrchr(name, '.') ?: "";
    size_t text = 0;

    for (size_t i = 0; i < UTIL_COUNT(others); i++)
        if (others[i].size
                ? count >= others[i].size && !memcmp(bytes, others[i].magic, others[i].size)
                : !strcasecmp(suffix, others[i].magic))
            return refuse(name, others[i].what, others[i].cure, problem);
    while (text < count && (bytes[text] >= ' ' || isspace(bytes[text])))
        text++;
    if (text == count)
        return refuse(name, "text, not a pcap or pcapng capture",
                      "capture with tcpdump's -w, or convert a hex dump with "
                      "`text2pcap FILE out.pcapng`",
                      problem);
    return refuse(name, "not a pcap or pcapng capture", "if Wireshark opens it, " EDITCAP, problem);
}
