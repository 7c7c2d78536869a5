# An alert lasts as long as its fault.
rule_files:
  - ../../monitoring/alerts.yml
evaluation_interval: 20m

tests:
  - interval: 1m
    input_series:
      - series: 'verbena_port_up{job="verbena",instance="bad",device="mlx5_0",port="1"}'
        values: 1x10 0x1600
    alert_rule_test:
      - alertname: RdmaPortDown
        eval_time: 25h
        exp_alerts:
          - exp_labels: {severity: critical, job: verbena, instance: bad, device: mlx5_0, port: "1"}
            exp_annotations: {summary: "bad mlx5_0/1 is down"}

  - interval: 1m
    input_series:
      - series: 'verbena_port_up{job="verbena",instance="bad",device="mlx5_0",port="1"}'
        values: 1x10 stale
      - series: 'up{job="verbena",instance="bad"}'
        values: 1x600
      - series: 'verbena_port_up{job="verbena",instance="good",device="mlx5_0",port="1"}'
        values: 1x10 stale
      - series: 'up{job="verbena",instance="good"}'
        values: 1x10 0x590
    alert_rule_test:
      - alertname: RdmaAdapterGone
        eval_time: 8h
        exp_alerts:
          - exp_labels: {severity: critical, job: verbena, instance: bad, device: mlx5_0, port: "1"}
            exp_annotations: {summary: "bad no longer has mlx5_0/1"}
