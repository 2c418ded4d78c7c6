# For k8s/components, which may read only the files below a kustomization.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
generatorOptions:
  disableNameSuffixHash: true
configMapGenerator:
  - name: compaction-proxy-dashboards
    files:
      - dashboards/compaction.json
      - dashboards/health.json
    options:
      labels:
        grafana_dashboard: "1"
  - name: compaction-proxy-alerts
    files:
      - alerts.yaml
    options:
      annotations:
        config.kubernetes.io/local-config: "true"
