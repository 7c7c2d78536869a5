# Each alert fires for the bad host, and not for the good one. test_verdicts.py tries whole clusters.
rule_files:
  - ../../monitoring/alerts.yml

tests:
  - interval: 1m
    input_series:
      - series: 'up{job="verbena",instance="bad"}'
        values: 0x10
      - series: 'up{job="verbena",instance="good"}'
        values: 1x10
    alert_rule_test:
      - alertname: RdmaExporterDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: verbena, instance: bad}
            exp_annotations: {summary: "bad does not answer"}

  - interval: 1m
    input_series:
      - series: 'verbena_port_up{job="verbena",instance="bad",device="mlx5_0",port="1"}'
        values: 1 1 0x10
      - series: 'verbena_port_up{job="verbena",instance="good",device="mlx5_0",port="1"}'
        values: 0x12
    alert_rule_test:
      - alertname: RdmaPortDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: verbena, instance: bad, device: mlx5_0, port: "1"}
            exp_annotations: {summary: "bad mlx5_0/1 is down"}

  - interval: 1m
    input_series:
      - series: 'verbena_port_link_downs_total{job="verbena",instance="bad",device="mlx5_0",port="1"}'
        values: 0+1x10
      - series: 'verbena_port_link_downs_total{job="verbena",instance="good",device="mlx5_0",port="1"}'
        values: 7x10
    alert_rule_test:
      - alertname: RdmaLinkFlapping
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: verbena, instance: bad, device: mlx5_0, port: "1"}
            exp_annotations: {summary: "bad mlx5_0/1 keeps going down"}

  - interval: 1m
    input_series:
      - series: 'verbena_port_link_rate_bytes_per_second{job="verbena",instance="bad",device="mlx5_0",port="1"}'
        values: 25000000000x20
      - series: 'verbena_port_link_rate_bytes_per_second{job="verbena",instance="good",device="mlx5_0",port="1"}'
        values: 50000000000x20
      - series: 'verbena_port_link_rate_bytes_per_second{job="verbena",instance="third",device="mlx5_0",port="1"}'
        values: 50000000000x20
      - series: 'verbena_port_up{job="verbena",instance="bad",device="mlx5_0",port="1"}'
        values: 1x20
      - series: 'verbena_port_up{job="verbena",instance="good",device="mlx5_0",port="1"}'
        values: 1x20
    alert_rule_test:
      - alertname: RdmaSlowLink
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: verbena, instance: bad, device: mlx5_0, port: "1"}
            exp_annotations: {summary: "bad mlx5_0/1 is slower than its peers"}

  - interval: 1m
    input_series:
      - series: 'verbena_port_mtu_bytes{job="verbena",instance="bad",device="mlx5_0",port="1"}'
        values: 1500x20
      - series: 'verbena_port_mtu_bytes{job="verbena",instance="good",device="mlx5_0",port="1"}'
        values: 9000x20
      - series: 'verbena_port_mtu_bytes{job="verbena",instance="third",device="mlx5_0",port="1"}'
        values: 9000x20
      - series: 'verbena_port_up{job="verbena",instance="bad",device="mlx5_0",port="1"}'
        values: 1x20
      - series: 'verbena_port_up{job="verbena",instance="good",device="mlx5_0",port="1"}'
        values: 1x20
    alert_rule_test:
      - alertname: RdmaWrongMtu
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: verbena, instance: bad, device: mlx5_0, port: "1"}
            exp_annotations: {summary: "bad mlx5_0/1 has MTU 1500, unlike its peers"}

  - interval: 1m
    input_series:
      - series: 'verbena_port_pcie_lanes{job="verbena",instance="bad",device="mlx5_0",port="1"}'
        values: 8x20
      - series: 'verbena_port_pcie_lanes{job="verbena",instance="good",device="mlx5_0",port="1"}'
        values: 16x20
      - series: 'verbena_port_pcie_max_lanes{job="verbena",instance="bad",device="mlx5_0",port="1"}'
        values: 16x20
      - series: 'verbena_port_pcie_max_lanes{job="verbena",instance="good",device="mlx5_0",port="1"}'
        values: 16x20
    alert_rule_test:
      - alertname: RdmaNarrowPcie
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: verbena, instance: bad, device: mlx5_0, port: "1"}
            exp_annotations: {summary: "bad mlx5_0 has only 8 PCIe lanes"}

  - interval: 1m
    input_series:
      - series: 'verbena_port_pause_sent_seconds_total{job="verbena",instance="bad",device="mlx5_0",port="1",priority="3"}'
        values: 0+30x20
      - series: 'verbena_port_pause_sent_seconds_total{job="verbena",instance="good",device="mlx5_0",port="1",priority="3"}'
        values: 0+1x20
    alert_rule_test:
      - alertname: RdmaPauseStorm
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: verbena, instance: bad, device: mlx5_0, port: "1", priority: "3"}
            exp_annotations: {summary: "bad mlx5_0/1 pauses priority 3 50% of the time"}

  - interval: 1m
    input_series:
      - series: 'verbena_port_sequence_errors_total{job="verbena",instance="bad",device="mlx5_0",port="1"}'
        values: 0+6000x20
      - series: 'verbena_port_sequence_errors_total{job="verbena",instance="good",device="mlx5_0",port="1"}'
        values: 0+6x20
      - series: 'verbena_port_transmit_packets_total{job="verbena",instance="bad",device="mlx5_0",port="1"}'
        values: 0+600000x20
      - series: 'verbena_port_transmit_packets_total{job="verbena",instance="good",device="mlx5_0",port="1"}'
        values: 0+600000x20
    alert_rule_test:
      - alertname: RdmaPacketLoss
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: verbena, instance: bad, device: mlx5_0, port: "1"}
            exp_annotations: {summary: "bad mlx5_0/1 loses 1% of its packets"}

  - interval: 1m
    input_series:
      - series: 'verbena_port_timeouts_total{job="verbena",instance="bad",device="mlx5_0",port="1"}'
        values: 0+600x20
      - series: 'verbena_port_timeouts_total{job="verbena",instance="good",device="mlx5_0",port="1"}'
        values: 9000x20
    alert_rule_test:
      - alertname: RdmaTimeouts
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: verbena, instance: bad, device: mlx5_0, port: "1"}
            exp_annotations: {summary: "bad mlx5_0/1 gets no acknowledgements in time"}

  - interval: 1m
    input_series:
      - series: 'verbena_port_stuck{job="verbena",instance="bad",device="mlx5_0",port="1",counter="symbol_errors"}'
        values: 1x20
    alert_rule_test:
      - alertname: RdmaCounterStuck
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: info, job: verbena, instance: bad, device: mlx5_0, port: "1", counter: symbol_errors}
            exp_annotations: {summary: "bad mlx5_0/1: symbol_errors has stopped at its maximum"}

  - interval: 1m
    input_series:
      - series: 'verbena_switch_port_transmit_discards_total{agent="bad",ifindex="3"}'
        values: 0+600x20
      - series: 'verbena_switch_port_transmit_discards_total{agent="good",ifindex="3"}'
        values: 50x20
    alert_rule_test:
      - alertname: RdmaSwitchDiscards
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, agent: bad, ifindex: "3"}
            exp_annotations: {summary: "switch bad drops packets on ifIndex 3"}

  # Ports that are not cabled do not set the usual MTU, and of two the larger is right.
  - interval: 1m
    input_series:
      - series: 'verbena_port_up{job="verbena",instance="good",device="mlx5_0",port="1"}'
        values: 1x20
      - series: 'verbena_port_up{job="verbena",instance="bad",device="mlx5_0",port="1"}'
        values: 1x20
      - series: 'verbena_port_up{job="verbena",instance="spare",device="mlx5_0",port="1"}'
        values: 0x20
      - series: 'verbena_port_mtu_bytes{job="verbena",instance="good",device="mlx5_0",port="1"}'
        values: 9000x20
      - series: 'verbena_port_mtu_bytes{job="verbena",instance="bad",device="mlx5_0",port="1"}'
        values: 1500x20
      - series: 'verbena_port_mtu_bytes{job="verbena",instance="spare",device="mlx5_0",port="1"}'
        values: 1500x20
    alert_rule_test:
      - alertname: RdmaWrongMtu
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: verbena, instance: bad, device: mlx5_0, port: "1"}
            exp_annotations: {summary: "bad mlx5_0/1 has MTU 1500, unlike its peers"}

  - interval: 1m
    input_series:
      - series: 'verbena_sflow_dropped_packets_total{agent="bad",ifindex="3",input="1",reason="acl",src="a",dst="b"}'
        values: 0+60x20
      - series: 'verbena_sflow_dropped_packets_total{agent="good",ifindex="3",input="1",reason="acl",src="a",dst="b"}'
        values: 60x20
    alert_rule_test:
      - alertname: RdmaSwitchDiscards
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, agent: bad, ifindex: "3"}
            exp_annotations: {summary: "switch bad drops packets on ifIndex 3"}

  - interval: 1m
    input_series:
      - series: 'verbena_switch_port_fcs_errors_total{agent="bad",ifindex="3"}'
        values: 0+600x20
      - series: 'verbena_switch_port_fcs_errors_total{agent="good",ifindex="3"}'
        values: 50x20
    alert_rule_test:
      - alertname: RdmaSwitchLinkErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, agent: bad, ifindex: "3"}
            exp_annotations: {summary: "switch bad has errors on the link of ifIndex 3"}

  # A link that goes down every 18 minutes alerts between its flaps too, until they stop.
  - interval: 1m
    input_series:
      - series: 'verbena_port_link_downs_total{job="verbena",instance="bad",device="mlx5_0",port="1"}'
        values: 0x4 1x17 2x17 3x17 4x17 5x40
    promql_expr_test:
      - expr: count_over_time(count(ALERTS{alertname="RdmaLinkFlapping"})[45m:1m] offset 15m) >= bool 45
        eval_time: 105m
        exp_samples: [{labels: "{}", value: 1}]
    alert_rule_test:
      - alertname: RdmaLinkFlapping
        eval_time: 105m

  # Loss on a port whose traffic is unknown.
  - interval: 1m
    input_series:
      - series: 'verbena_port_sequence_errors_total{job="verbena",instance="bad",device="mlx5_0",port="1"}'
        values: 0+60000x20
    alert_rule_test:
      - alertname: RdmaPacketLoss
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: verbena, instance: bad, device: mlx5_0, port: "1"}
            exp_annotations: {summary: "bad mlx5_0/1 loses packets"}
