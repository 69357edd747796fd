{{- if ne .Values.mode "client" }}
{{- $monitoring := .Values.monitoring }}
{{- $job := print .Release.Namespace "/" (include "streamer.name" .) }}
{{- $metadata := include "streamer.metadata" . | fromYaml }}
{{- $_ := merge $metadata.labels $monitoring.labels }}
{{- if $monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels: {{- include "streamer.daemonLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: streamer
      path: /metrics
      authorization:
        credentials:
          name: {{ $monitoring.token.secret | default (include "streamer.tokenSecret" .) | quote }}
          key: {{ quote $monitoring.token.key }}
      {{- with .Values.secrets.tls }}
      scheme: https
      tlsConfig:
        serverName: {{ include "streamer.peerHost" $ }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
      {{- end }}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec: {{- .Files.Get "files/alerts.yaml" | replace "$job" $job | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
{{- $dashboard := .Files.Get "files/dashboard.json" | replace "$job" $job | fromJson }}
{{- $_ := set $dashboard "title" (print "streamer: " $job) }}
{{- $_ := set $dashboard "uid" (sha1sum $job) }}
{{- $_ := set $metadata.labels "grafana_dashboard" (get $monitoring.labels "grafana_dashboard" | default "1") }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ toJson $metadata }}
data:
  streamer-{{ replace "/" "." $job }}.json: {{ toJson $dashboard | quote }}
{{- end }}
{{- end }}
