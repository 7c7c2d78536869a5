set(sources
    chap.c keys.c link.c pdu.c rdma.c tcp.c url.c
    initiator/command.c initiator/disk.c initiator/login.c initiator/regions.c
    initiator/requests.c initiator/session.c
    target/connection.c target/login.c target/portal.c target/target.c target/task.c
    target/workers.c)

verbena_folder(iser SOURCES ${sources} client.c copy.c USES scsi wire util
               PACKAGES librdmacm libibverbs libisal nettle IN_COMMAND)

# The public library is the same code.
verbena_public_library(iser SOURCES ${sources}
                       LINKS vb_scsi vb_wire vb_util PkgConfig::librdmacm PkgConfig::libibverbs
                             PkgConfig::libisal PkgConfig::nettle)
