{{- if .Values.valkey.enabled }}
# One persistent server. While it restarts, replicas serve from memory.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: compaction-proxy-valkey
  labels:
    app.kubernetes.io/name: compaction-proxy-valkey
spec:
  serviceName: compaction-proxy-valkey
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: compaction-proxy-valkey
  template:
    metadata:
      labels:
        app.kubernetes.io/name: compaction-proxy-valkey
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: valkey
          image: {{ .Values.valkey.image | quote }}
          command: [valkey-server]
          args:
            - --requirepass
            - $(VALKEYCLI_AUTH)
            - --dir
            - /data
            - --save
            - ""
            - --appendonly
            - "yes"
            - --maxmemory
            - {{ .Values.valkey.maxmemory }}
            # The keys that open the store have no expiry, so this policy never evicts them.
            - --maxmemory-policy
            - volatile-lru
          env:
            - name: VALKEYCLI_AUTH
              valueFrom:
                secretKeyRef: {name: {{ .Values.existingSecret | quote }}, key: valkey-password}
          ports:
            - name: valkey
              containerPort: 6379
          readinessProbe:
            exec:
              command: [valkey-cli, -e, ping]
            periodSeconds: 3
            timeoutSeconds: 3
          livenessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 10
            failureThreshold: 6
          resources: {{- toYaml .Values.valkey.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /data
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ .Values.valkey.storage | quote }} }
---
apiVersion: v1
kind: Service
metadata:
  name: compaction-proxy-valkey
  labels:
    app.kubernetes.io/name: compaction-proxy-valkey
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: compaction-proxy-valkey
  ports:
    - name: valkey
      port: 6379
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: compaction-proxy-valkey
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: compaction-proxy-valkey
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: compaction-proxy
      ports:
        - port: valkey
{{- end }}
