verbena_folder(verbs
  SOURCES accommodation.c ah.c attach.c capabilities.c context.c cq.c cq_ex.c device.c domain.c
          events.c explain.c failure.c forward.c gids.c guard.c keys.c link.c memlock.c mixing.c
          modify.c mr.c mw.c notice.c pages.c publish.c purge.c qp.c remote.c rq.c sq.c srq.c state.c wr.c
          worst/doorbell.c worst/life.c worst/peer.c worst/poll.c worst/stage.c worst/withhold.c
  USES counters engine fault host notice profile snapshot record util wire)
