apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: compaction-proxy
  labels:
    app.kubernetes.io/name: compaction-proxy
spec: {}
