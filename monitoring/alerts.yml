# The faults that `verbena top` finds, with its limits. docs/monitoring.md states them.
groups:
  - name: verbena
    rules:
      # When each adapter's port was last active. The rule feeds on itself, so it outlasts any range.
      # A port that is gone is forgotten after 30 days.
      - record: verbena:port_last_up:timestamp
        expr: |
          (timestamp(verbena_port_up == 1) unless verbena_port_processes)
            or (last_over_time(verbena:port_last_up:timestamp[6h]) and verbena_port_up)
            or last_over_time(verbena:port_last_up:timestamp[6h]) > time() - 30 * 86400

      # 1 for each port, with its model if that is known.
      - record: verbena:port_model:info
        expr: |
          max without (source, interface, link_layer, firmware, pci_address, driver) (verbena_port_info)
            or ignoring (model) verbena_port_up * 0 + 1

      # The packets in a port's busier direction, but at least a hundredth of what its link can carry.
      - record: verbena:port_packets:rate3m
        expr: |
          max without (part) (
              label_replace(rate(verbena_port_transmit_packets_total[3m]), "part", "sent", "", "")
              or label_replace(rate(verbena_port_receive_packets_total[3m]), "part", "received", "", "")
              or verbena_port_link_rate_bytes_per_second / 4200 / 100)

      # A bond that has lost a leg has an alert of its own.
      - record: verbena:port_link_rate:active
        expr: |
          (verbena_port_link_rate_bytes_per_second > 0 unless verbena_port_up == 0
              unless verbena_port_bond_legs_up < verbena_port_bond_legs)
            * ignoring (model) group_left (model) verbena:port_model:info

      - record: verbena:port_rdma_mtu:active
        expr: |
          ((2 ^ floor(log2(clamp(verbena_port_mtu_bytes - 96, 256, 4096))) unless verbena_port_processes)
              or verbena_port_rdma_mtu_bytes + 0)
            unless verbena_port_up == 0
            unless on (job, instance, device, port) verbena_port_info{link_layer="InfiniBand"}

      - record: verbena:port_pcie_transfers:active
        expr: |
          (verbena_port_pcie_lanes * verbena_port_pcie_transfers_per_second unless verbena_port_up == 0)
            * ignoring (model) group_left (model) verbena:port_model:info

      # The share of its link that a port uses.
      - record: verbena:port_use:rate3m
        expr: |
          (rate(verbena_port_transmit_bytes_total[3m]) > rate(verbena_port_receive_bytes_total[3m])
              or rate(verbena_port_receive_bytes_total[3m]))
            / ignoring (model) verbena:port_link_rate:active

      # The same, of the ports that are not idle.
      - record: verbena:port_load:rate3m
        expr: verbena:port_use:rate3m >= 0.02

      - alert: RdmaExporterDown
        expr: up{job=~".*verbena.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: RdmaPortDown
        # Only a port that has been up, or whose peers are: many adapters have one that is not cabled.
        expr: |
          verbena_port_up == 0 and (
              verbena:port_last_up:timestamp or verbena_port_was_up
              or verbena_port_state_id == 2 or verbena_port_state_id == 3
              or sum without (model) (verbena:port_model:info and on (job, device, port, model)
                  avg by (job, device, port, model) (
                      verbena_port_up * ignoring (model) group_left (model) verbena:port_model:info) >= 0.5))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} is down"

      - alert: RdmaAdapterGone
        expr: (verbena:port_last_up:timestamp unless verbena_port_up) and on (job, instance) up == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} no longer has {{ $labels.device }}/{{ $labels.port }}"

      # The adapters of each model on a host that has a few less than is usual.
      - record: verbena:host_adapters:short
        expr: |
          count by (job, instance, model) (verbena_port_info{source="adapter"})
            < on (job, model) group_left
              floor(quantile by (job, model) (0.5, count by (job, instance, model) (verbena_port_info{source="adapter"})))
            >= on (job, model) group_left
              quantile by (job, model) (0.5, count by (job, instance, model) (verbena_port_info{source="adapter"})) / 2
            and on (job, instance)
              count by (job, instance) (verbena_port_info{source="adapter"})
                < on (job) group_left
              quantile by (job) (0.5, count by (job, instance) (verbena_port_info{source="adapter"}))

      - alert: RdmaAdapterMissing
        # For an adapter that Prometheus has never seen. Many hosts that are alike are built that way.
        expr: |
          verbena:host_adapters:short
            and on (job, model) count by (job, model) (verbena:host_adapters:short)
              <= count by (job, model) (count by (job, instance, model) (verbena_port_info)) / 4 + 0.5
            unless on (job, instance) (verbena:port_last_up:timestamp unless verbena_port_up)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has fewer adapters than its peers"

      - alert: RdmaBondLegDown
        expr: verbena_port_bond_legs_up < verbena_port_bond_legs unless verbena_port_up == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} has lost a leg of its bond"

      - alert: RdmaLinkFlapping
        # The second part holds it between the flaps of a link that goes down a few times an hour.
        expr: |
          increase(verbena_port_link_downs_total[15m]) >= 2
            or (increase(verbena_port_link_downs_total[1h]) >= 3 and increase(verbena_port_link_downs_total[20m]) > 0)
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} keeps going down"

      - alert: RdmaLinkErrors
        expr: |
          rate(verbena_port_fcs_errors_total[3m]) >= 1
            or rate(verbena_port_symbol_errors_total[3m]) >= 1
            or rate(verbena_port_fec_uncorrectable_blocks_total[3m]) >= 1
            or rate(verbena_port_receive_errors_total[3m]) >= 1
            or rate(verbena_port_icrc_errors_total[3m]) >= 1
            or rate(verbena_port_remote_physical_errors_total[3m]) >= 1
            or increase(verbena_port_link_recoveries_total[15m]) >= 2
            or increase(verbena_port_link_integrity_errors_total[15m]) >= 2
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} has errors on its link"

      - alert: RdmaWeakSignal
        expr: |
          rate(verbena_port_fec_corrected_bits_total[3m])
            / (8 * verbena_port_link_rate_bytes_per_second > 0) >= 1e-5
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} needs FEC for many of its bits"

      - alert: RdmaDiscards
        expr: |
          (rate(verbena_port_receive_discards_total[3m]) > 1
              unless rate(verbena_port_receive_discards_total[3m]) < clamp_max(1e-5 * verbena:port_packets:rate3m, 20))
            or (rate(verbena_port_transmit_discards_total[3m]) > 1 unless verbena_port_up == 0
              unless rate(verbena_port_transmit_discards_total[3m]) < clamp_max(1e-5 * verbena:port_packets:rate3m, 20))
            or increase(verbena_port_buffer_overruns_total[15m]) >= 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} drops packets"

      # Here and below: over a quarter of a rail, rounded, are a second kind of host.
      - record: verbena:port_link_rate:low
        expr: |
          verbena:port_link_rate:active < on (job, device, port, model) group_left
            quantile by (job, device, port, model) (0.5, verbena:port_link_rate:active)

      - alert: RdmaSlowLink
        expr: |
          verbena:port_link_rate:low and on (job, device, port, model)
            count by (job, device, port, model) (verbena:port_link_rate:low)
              <= count by (job, device, port, model) (verbena:port_link_rate:active) / 4 + 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} is slower than its peers"

      # Of two ports that differ, the one with the smaller MTU is wrong.
      - record: verbena:port_rdma_mtu:odd
        expr: |
          verbena:port_rdma_mtu:active != on (job, device, port) group_left
            2 ^ ceil(quantile by (job, device, port) (0.5, log2(verbena:port_rdma_mtu:active)))
            unless (verbena:port_rdma_mtu:active == on (job, device, port) group_left
                max by (job, device, port) (verbena:port_rdma_mtu:active)
              and on (job, device, port) count by (job, device, port) (verbena:port_rdma_mtu:active) == 2)

      - alert: RdmaWrongMtu
        expr: |
          (verbena_port_mtu_bytes or verbena_port_rdma_mtu_bytes) and (
            verbena:port_rdma_mtu:odd and on (job, device, port)
              count by (job, device, port) (verbena:port_rdma_mtu:odd)
                <= count by (job, device, port) (verbena:port_rdma_mtu:active) / 4 + 0.5)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} has MTU {{ $value }}, unlike its peers"

      # A lesser slot is no fault while it can carry the link, and the port's peers are alike.
      - record: verbena:port_pcie_transfers:harmless
        expr: |
          (verbena:port_pcie_transfers:active >= on (job, device, port, model) group_left
              quantile by (job, device, port, model) (0.5, verbena:port_pcie_transfers:active))
            * 128 / 130 / 8 >= ignoring (model) verbena_port_link_rate_bytes_per_second

      - alert: RdmaNarrowPcie
        expr: |
          verbena_port_pcie_lanes < verbena_port_pcie_max_lanes
            unless verbena_port_up == 0 unless verbena:port_pcie_transfers:harmless
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }} has only {{ $value }} PCIe lanes"

      - alert: RdmaSlowPcie
        expr: |
          (verbena_port_pcie_transfers_per_second < verbena_port_pcie_max_transfers_per_second) / 1e9
            unless verbena_port_up == 0 unless verbena:port_pcie_transfers:harmless
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }} has a PCIe link of only {{ $value }} GT/s"

      - alert: RdmaPcieTrouble
        expr: rate(verbena_port_pcie_stalled_seconds_total[3m]) >= 0.2 or rate(verbena_port_pcie_errors_total[3m]) >= 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }} has stalls or errors on its PCIe link"

      - alert: RdmaPauseStorm
        expr: rate(verbena_port_pause_sent_seconds_total[2m]) > 0.2
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} pauses priority {{ $labels.priority }} {{ $value | humanizePercentage }} of the time"

      - alert: RdmaPauseFrames
        # For drivers that do not count the time, and adapters that paused until they gave up.
        expr: |
          (sum without (priority) (rate(verbena_port_pause_sent_frames_total[2m])) >= 1e4
              unless ignoring (priority) rate(verbena_port_pause_sent_seconds_total[2m]) > 0)
            or increase(verbena_port_pause_storms_total[15m]) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} sends a storm of pause frames"

      - alert: RdmaPaused
        expr: |
          sum without (priority) (rate(verbena_port_pause_received_seconds_total[2m])) > 0.2
            or (sum without (priority) (rate(verbena_port_pause_received_frames_total[2m])) >= 1e4
              unless ignoring (priority) rate(verbena_port_pause_received_seconds_total[2m]) > 0)
            or rate(verbena_port_transmit_wait_ticks_total[2m]) >= 1e8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} is held up by flow control"

      # One loss resends many packets, so where there are NAKs they are the better count.
      - record: verbena:port_resends:rate3m
        expr: |
          rate(verbena_port_retransmitted_packets_total[3m]) unless verbena_port_processes
            unless 1000 * rate(verbena_port_sequence_errors_total[3m]) > rate(verbena_port_retransmitted_packets_total[3m])

      - record: verbena:job_duplicates:many
        expr: |
          2 * sum by (job) (topk by (job) (8, rate(verbena_port_duplicate_packets_total[3m])))
            > sum by (job) (topk by (job) (8, rate(verbena_port_retransmitted_packets_total[3m])))

      # The signs of loss, each under the label `sign`. What is resent and arrives twice was not lost,
      # and has the sign `twice`.
      - record: verbena:port_loss:rate3m
        expr: |
          label_replace(rate(verbena_port_sequence_errors_total[3m]), "sign", "naks", "", "")
            or label_replace(rate(verbena_port_out_of_sequence_packets_total[3m]), "sign", "gaps", "", "")
            or label_replace(verbena:port_resends:rate3m unless on (job) verbena:job_duplicates:many, "sign", "resends", "", "")
            or label_replace(verbena:port_resends:rate3m and on (job) verbena:job_duplicates:many, "sign", "twice", "", "")

      - record: verbena:port_loss:bad
        expr: |
          (verbena:port_loss:rate3m > 1
              unless verbena:port_loss:rate3m < ignoring (sign) group_left 1e-4 * verbena:port_packets:rate3m)
            or verbena:port_loss:rate3m >= 100
              > on (job, sign) group_left 5 * quantile by (job, sign) (0.75, verbena:port_loss:rate3m)

      - alert: RdmaPacketLoss
        # Its value is 0 where the port's traffic is unknown.
        expr: |
          max without (sign) (verbena:port_loss:bad{sign=~"naks|resends"}) / (verbena:port_packets:rate3m > 0)
            or max without (sign) (verbena:port_loss:bad{sign=~"naks|resends"} >= 100) * 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} loses {{ if $value }}{{ $value | humanizePercentage }} of its {{ end }}packets"

      - alert: RdmaMissedPackets
        expr: max without (sign) (verbena:port_loss:bad{sign="gaps"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} misses packets that are sent to it"

      - alert: RdmaTimeouts
        expr: rate(verbena_port_timeouts_total[3m]) >= 2 or max without (sign) (verbena:port_loss:bad{sign="twice"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} gets no acknowledgements in time"

      - alert: RdmaRetriesExceeded
        expr: increase(verbena_port_retries_exceeded_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} has QPs that run out of retries"

      - alert: RdmaRefusedRequests
        expr: rate(verbena_port_naks_received_total[3m]) >= 1
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }}: peers refuse its programs' requests"

      - alert: RdmaLateReceives
        expr: |
          (rate(verbena_port_rnr_naks_sent_total[3m]) > 0 or rate(verbena_port_no_receive_drops_total[3m])) > 1
            > clamp_max(1e-2 * verbena:port_packets:rate3m, 1000)
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }}: programs post receives late"

      # The median load of a rail's ports in use, where it is high and they carry nearly the same.
      - record: verbena:rail_load:even
        expr: |
          quantile by (job, device, port) (0.5, verbena:port_load:rate3m) >= 0.25
            and quantile by (job, device, port) (0.9, verbena:port_load:rate3m)
              / quantile by (job, device, port) (0.34, verbena:port_load:rate3m)
              <= 1 + clamp_max(0.025 * (count by (job, device, port) (verbena:port_load:rate3m) > 3), 0.25)

      - record: verbena:port_load:behind
        expr: verbena:port_load:rate3m < on (job, device, port) group_left verbena:rail_load:even / 2

      # A port's load beside that of the busiest port on its host, if that one is busy.
      - record: verbena:port_load:of_best
        expr: |
          verbena:port_use:rate3m * ignoring (model) group_left (model) verbena:port_model:info
            / on (job, instance, model) group_left () (max by (job, instance, model) (
                verbena:port_use:rate3m * ignoring (model) group_left (model) verbena:port_model:info) >= 0.25)

      # The ports of each rail that carry as much as their host's busiest, and are not alone in that.
      - record: verbena:rail_ports:even
        expr: |
          count by (job, device, port, model) (verbena:port_load:of_best >= 0.9
            and on (job, instance, model) count by (job, instance, model) (verbena:port_load:of_best >= 0.9) > 1) > 1

      - alert: RdmaStraggler
        expr: |
          verbena:port_load:behind and on (job, device, port)
            count by (job, device, port) (verbena:port_load:behind)
              <= clamp_min(count by (job, device, port) (verbena:port_load:rate3m) / 10, 1)
            or (verbena:port_use:rate3m < on (job, device, port) group_left
                  quantile by (job, device, port) (0.5, verbena:port_load:rate3m) / 2
              and ignoring (model) (verbena:port_load:of_best < 0.5 and on (job, device, port, model)
                count by (job, device, port, model) (verbena:port_load:of_best) - verbena:rail_ports:even
                  <= (verbena:rail_ports:even / 10 > 2 or clamp_max(verbena:rail_ports:even / 2, 2))))
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} carries under half of what its peers do"

      - alert: RdmaCounterStuck
        expr: verbena_port_stuck == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }}: {{ $labels.counter }} has stopped at its maximum"

      - alert: RdmaSwitchDiscards
        expr: |
          (rate(verbena_switch_port_transmit_discards_total[3m]) > 1 unless verbena_switch_port_up == 0
              unless rate(verbena_switch_port_transmit_discards_total[3m])
                < clamp_max(1e-5 * rate(verbena_switch_port_transmit_packets_total[3m]), 20))
            or (rate(verbena_switch_port_receive_discards_total[3m]) > 1
              unless rate(verbena_switch_port_receive_discards_total[3m])
                < clamp_max(1e-5 * rate(verbena_switch_port_receive_packets_total[3m]), 20))
            or sum without (input, reason, src, dst) (rate(verbena_sflow_dropped_packets_total[3m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "switch {{ $labels.agent }} drops packets on ifIndex {{ $labels.ifindex }}"

      - alert: RdmaSwitchLinkErrors
        expr: |
          rate(verbena_switch_port_fcs_errors_total[3m]) >= 1
            or rate(verbena_switch_port_symbol_errors_total[3m]) >= 1
            or rate(verbena_switch_port_receive_errors_total[3m]) >= 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "switch {{ $labels.agent }} has errors on the link of ifIndex {{ $labels.ifindex }}"
