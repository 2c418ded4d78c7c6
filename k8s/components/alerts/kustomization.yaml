# A PrometheusRule whose groups are those of grafana/alerts.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - rule.yaml
transformers:
  - from-file
  - into-spec.yaml
