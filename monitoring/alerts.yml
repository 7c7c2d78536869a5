groups:
  - name: verbena
    rules:
      - alert: RdmaExporterDown
        expr: up{job=~".*verbena.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: RdmaPortDown
        # Only a port that was in use: many adapters have one that is not cabled.
        expr: verbena_port_up == 0 and max_over_time(verbena_port_up[1d]) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} is down"

      - alert: RdmaLinkFlapping
        expr: increase(verbena_port_link_downs_total[15m]) >= 2
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} keeps going down"

      - alert: RdmaSlowLink
        expr: |
          (verbena_port_link_rate_bytes_per_second and verbena_port_up == 1)
            < on (job, device, port) group_left
          quantile by (job, device, port) (0.5, verbena_port_link_rate_bytes_per_second)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} is slower than its peers"

      - alert: RdmaWrongMtu
        expr: |
          (verbena_port_mtu_bytes and verbena_port_up == 1)
            != on (job, device, port) group_left
          quantile by (job, device, port) (0.5, verbena_port_mtu_bytes)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} has MTU {{ $value }}, unlike its peers"

      - alert: RdmaNarrowPcie
        expr: verbena_port_pcie_lanes < verbena_port_pcie_max_lanes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }} has only {{ $value }} PCIe lanes"

      - alert: RdmaPauseStorm
        expr: rate(verbena_port_pause_sent_seconds_total[2m]) > 0.2
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} pauses priority {{ $labels.priority }} {{ $value | humanizePercentage }} of the time"

      - alert: RdmaPacketLoss
        expr: |
          (rate(verbena_port_sequence_errors_total[5m]) > 1)
            / rate(verbena_port_transmit_packets_total[5m]) > 1e-4
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} loses {{ $value | humanizePercentage }} of its packets"

      - alert: RdmaTimeouts
        expr: rate(verbena_port_timeouts_total[5m]) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }} waits in vain for acknowledgements"

      - alert: RdmaCounterStuck
        expr: verbena_port_stuck == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }}/{{ $labels.port }}: {{ $labels.counter }} has stopped at its maximum"

      - alert: RdmaSwitchDiscards
        expr: rate(verbena_switch_port_transmit_discards_total[5m]) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "switch {{ $labels.agent }} drops packets on ifIndex {{ $labels.ifindex }}"
