apiVersion: v1
kind: ConfigMap
metadata:
  name: compaction-proxy
data:
  proxy.toml: {{ .Values.config | default (.Files.Get "files/proxy.toml") | toJson }}
