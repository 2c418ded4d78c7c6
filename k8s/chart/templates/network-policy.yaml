{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: compaction-proxy
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: compaction-proxy
  policyTypes: [Ingress, Egress]
  ingress:
    # Give this label to your clients' namespaces, and to the ingress controller's.
    - from:
        - namespaceSelector:
            matchLabels:
              compaction-proxy/client: "true"
      ports:
        - port: http
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ .Values.networkPolicy.monitoringNamespace | quote }}
      ports:
        - port: admin
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    - ports:
        {{- range .Values.networkPolicy.egressPorts }}
        - port: {{ . }}
        {{- end }}
{{- end }}
