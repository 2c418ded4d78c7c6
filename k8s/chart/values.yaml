# The defaults give the objects of ../kustomization.yaml. Their names are fixed, so install one release
# in a namespace. docs/operations.md says how to make the Secret.
image:
  repository: registry.example.com/compaction-proxy
  tag: "" # The chart's appVersion.
existingSecret: compaction-proxy

# The text of proxy.toml, in place of files/proxy.toml: --set-file config=proxy.toml
config: ""
replicas: 3 # With no autoscaler.
# One process uses about one core. A CPU limit would only stall streams.
resources:
  requests: {cpu: "1", memory: 768Mi}
  limits: {memory: 2Gi}

valkey:
  enabled: true # Otherwise the Secret's `store` is your store's URL.
  image: valkey/valkey:9.1.0-alpine
  maxmemory: 3gb
  storage: 16Gi
  # Above maxmemory, for the pages that are copied while the log is rewritten.
  resources:
    requests: {cpu: 500m, memory: 4Gi}
    limits: {memory: 5Gi}
autoscaler:
  enabled: true
  minReplicas: 3
  maxReplicas: 50
disruptionBudget:
  enabled: true
networkPolicy:
  enabled: true
  monitoringNamespace: monitoring
  # Providers and the store. Add the port of any other upstream, sentinel, collector or webhook.
  egressPorts: [443, 6379]
serviceMonitor:
  enabled: false
alerts:
  enabled: false
dashboards:
  enabled: false
ingress:
  enabled: false
  className: nginx
  host: compaction-proxy.example.com
  tlsSecret: compaction-proxy-tls
