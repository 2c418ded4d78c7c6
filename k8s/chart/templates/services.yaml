apiVersion: v1
kind: Service
metadata:
  name: compaction-proxy
  labels:
    app.kubernetes.io/name: compaction-proxy
spec:
  selector:
    app.kubernetes.io/name: compaction-proxy
  ports:
    - name: http
      port: 80
      targetPort: http
---
# A Service of its own, so that exposing the proxy never exposes the metrics or the API.
apiVersion: v1
kind: Service
metadata:
  name: compaction-proxy-admin
  labels:
    app.kubernetes.io/name: compaction-proxy
    app.kubernetes.io/component: admin
spec:
  selector:
    app.kubernetes.io/name: compaction-proxy
  ports:
    - name: admin
      port: 8701
      targetPort: admin
