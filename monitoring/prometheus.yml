# A whole Prometheus configuration; or copy the job and the rule file into your own.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The rules and `verbena top` know a host that has never answered by "verbena" in its job's name.
  - job_name: verbena
    scrape_timeout: 10s
    static_configs:
      - targets:
          - node1.example:9791
          - node2.example:9791
