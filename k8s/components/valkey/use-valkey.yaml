apiVersion: apps/v1
kind: Deployment
metadata:
  name: compaction-proxy
spec:
  template:
    spec:
      containers:
        - name: proxy
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: compaction-proxy, key: valkey-password}
            - name: COMPACTION_PROXY_STORE
              value: redis://:$(VALKEY_PASSWORD)@compaction-proxy-valkey:6379
              valueFrom: null
