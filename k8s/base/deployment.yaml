apiVersion: apps/v1
kind: Deployment
metadata:
  name: compaction-proxy
  labels:
    app.kubernetes.io/name: compaction-proxy
spec:
  replicas: 3
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 25%
  selector:
    matchLabels:
      app.kubernetes.io/name: compaction-proxy
  template:
    metadata:
      labels:
        app.kubernetes.io/name: compaction-proxy
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # A reply can stream for minutes. A replica exits as soon as its last one ends.
      terminationGracePeriodSeconds: 640
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: compaction-proxy
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: compaction-proxy
      containers:
        - name: proxy
          image: compaction-proxy
          args:
            - serve
            - --host=0.0.0.0
            - --admin-host=0.0.0.0
            - --config=/etc/compaction-proxy/proxy.toml
          env:
            - name: COMPACTION_PROXY_STORE
              valueFrom:
                secretKeyRef: {name: compaction-proxy, key: store}
            - name: COMPACTION_PROXY_SECRET
              valueFrom:
                secretKeyRef: {name: compaction-proxy, key: secret}
            - name: COMPACTION_PROXY_OTHER_SECRETS
              valueFrom:
                secretKeyRef: {name: compaction-proxy, key: other-secrets, optional: true}
            - name: COMPACTION_PROXY_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: compaction-proxy, key: admin-token, optional: true}
          ports:
            - name: http
              containerPort: 8700
            - name: admin
              containerPort: 8701
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            # One process uses about one core. A CPU limit would only stall streams.
            requests: {cpu: "1", memory: 768Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            # The whole volume: a file mounted by subPath is never updated.
            - name: config
              mountPath: /etc/compaction-proxy
              readOnly: true
      volumes:
        - name: config
          configMap:
            name: compaction-proxy
