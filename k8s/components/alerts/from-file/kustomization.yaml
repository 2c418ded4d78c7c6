# Kustomize reads a plain rules file only as text. So this builds a patch with that text in it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - patch.yaml
  - ../../../../grafana
replacements:
  - source: {kind: ConfigMap, name: compaction-proxy-alerts, fieldPath: "data.[alerts.yaml]"}
    targets:
      - select: {kind: PatchTransformer}
        fieldPaths: [patch]
        options: {delimiter: "# rules\n", index: 1}
transformers:
  - |
    apiVersion: builtin
    kind: PatchTransformer
    metadata: {name: leave-only-the-patch}
    target: {kind: ConfigMap}
    patch: '{"$patch": "delete", "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "any"}}'
