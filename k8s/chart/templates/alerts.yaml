{{- if .Values.alerts.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: compaction-proxy
  labels:
    app.kubernetes.io/name: compaction-proxy
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
