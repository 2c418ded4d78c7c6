{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: compaction-proxy
  labels:
    app.kubernetes.io/name: compaction-proxy
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: compaction-proxy
      app.kubernetes.io/component: admin
  endpoints:
    - port: admin
      path: /metrics
      interval: 15s
{{- end }}
