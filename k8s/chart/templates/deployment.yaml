apiVersion: apps/v1
kind: Deployment
metadata:
  name: compaction-proxy
  labels:
    app.kubernetes.io/name: compaction-proxy
spec:
  {{- if not .Values.autoscaler.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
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
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          args:
            - serve
            - --host=0.0.0.0
            - --admin-host=0.0.0.0
            - --config=/etc/compaction-proxy/proxy.toml
          env:
            {{- if .Values.valkey.enabled }}
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ .Values.existingSecret | quote }}, key: valkey-password}
            - name: COMPACTION_PROXY_STORE
              value: redis://:$(VALKEY_PASSWORD)@compaction-proxy-valkey:6379
            {{- else }}
            - name: COMPACTION_PROXY_STORE
              valueFrom:
                secretKeyRef: {name: {{ .Values.existingSecret | quote }}, key: store}
            {{- end }}
            - name: COMPACTION_PROXY_SECRET
              valueFrom:
                secretKeyRef: {name: {{ .Values.existingSecret | quote }}, key: secret}
            - name: COMPACTION_PROXY_OTHER_SECRETS
              valueFrom:
                secretKeyRef: {name: {{ .Values.existingSecret | quote }}, key: other-secrets, optional: true}
            - name: COMPACTION_PROXY_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ .Values.existingSecret | quote }}, key: admin-token, optional: true}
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
          resources: {{- toYaml .Values.resources | nindent 12 }}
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
