apiVersion: builtin
kind: PatchTransformer
metadata:
  name: groups-into-spec
target: {kind: PrometheusRule, name: compaction-proxy}
patch: |
  - {op: move, from: /groups, path: /spec/groups}
