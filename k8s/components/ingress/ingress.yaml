# An example for ingress-nginx. Whatever you use must not buffer, and must allow large bodies and long silences.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: compaction-proxy
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-body-size: 128m
    nginx.ingress.kubernetes.io/proxy-read-timeout: "7200"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "7200"
spec:
  ingressClassName: nginx
  tls:
    - hosts: [compaction-proxy.example.com]
      secretName: compaction-proxy-tls
  rules:
    - host: compaction-proxy.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: compaction-proxy
                port:
                  name: http
