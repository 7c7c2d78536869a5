set(sources
    chap.c keys.c link.c pdu.c rdma.c reason.c tcp.c url.c
    initiator/cache.c initiator/command.c initiator/disk.c initiator/login.c
    initiator/recovery.c initiator/regions.c initiator/requests.c initiator/session.c
    target/attention.c target/connection.c target/login.c target/portal.c target/target.c
    target/task.c target/workers.c)

verbena_folder(iser SOURCES ${sources} client.c copy.c owner.c holes.c
               USES host scsi wire util PACKAGES librdmacm libibverbs libisal nettle
               IN_COMMAND)

# The public library is the same code.
verbena_public_library(iser SOURCES ${sources}
                       LINKS vb_scsi vb_wire vb_util PkgConfig::librdmacm PkgConfig::libibverbs
                             PkgConfig::libisal PkgConfig::nettle)
