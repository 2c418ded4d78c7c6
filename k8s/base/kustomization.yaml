apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - services.yaml
configMapGenerator:
  - name: compaction-proxy
    files:
      - proxy.toml
    options:
      # With a fixed name, running replicas reload the file instead of being replaced.
      disableNameSuffixHash: true
