apiVersion: 1
providers:
  - name: compaction-proxy
    folder: compaction-proxy
    type: file
    options:
      path: /etc/grafana/dashboards
