apiVersion: builtin
kind: PatchTransformer
metadata:
  name: rules-from-file
target: {kind: PrometheusRule, name: compaction-proxy}
patch: |
  apiVersion: monitoring.coreos.com/v1
  kind: PrometheusRule
  metadata:
    name: compaction-proxy
  # rules
