verbena_folder(roce
  SOURCES completer.c datagram.c express.c icrc_blocks.c multicast.c network.c peer.c receive.c replies.c requester.c
          responder.c retry.c ring.c ring_copy.c ring_link.c slice.c transport.c udp_fault.c udp_receive.c
          udp_send.c udp_sockets.c
  USES broker capture counters engine fault host util verbs wire)
