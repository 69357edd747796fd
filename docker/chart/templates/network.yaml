{{- if ne .Values.mode "client" }}
{{- if .Values.peers.enabled }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "streamer.name" . }}-peers
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "streamer.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # For a daemon that falls back to DNS: peers share a load long before they are ready.
  publishNotReadyAddresses: true
  selector: {{- include "streamer.daemonLabels" . | nindent 4 }}
  ports:
    - {name: streamer, port: 8470}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "streamer.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "streamer.daemonLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq .Values.mode "sidecar" }}
    - ports: [{port: {{ int .Values.engine.port }}}]
    {{- end }}
    - ports: [{port: 8470}]
      from:
        - podSelector:
            matchLabels: {{- include "streamer.daemonLabels" . | nindent 14 }}
        {{- if .Values.monitoring.podMonitor }}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .Values.monitoring.namespace }}}
        {{- end }}
        {{- include "streamer.items" .Values.networkPolicy.from | indent 8 }}
{{- end }}
{{- end }}
