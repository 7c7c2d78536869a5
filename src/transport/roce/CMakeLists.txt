verbena_folder(roce
  SOURCES completer.c datagram.c express.c multicast.c network.c peer.c receipts.c receive.c replies.c
          requester.c responder.c retry.c ring.c ring_link.c slice.c stores.c transport.c udp_fault.c
          udp_loan.c udp_receive.c udp_run.c udp_send.c udp_slice.c udp_sockets.c
  USES broker capture counters crc engine fault host util verbs wire)
