global:
  scrape_interval: 15s
rule_files:
  - alerts.yaml
scrape_configs:
  - job_name: compaction-proxy
    static_configs:
      - targets: ["proxy:8701"]
