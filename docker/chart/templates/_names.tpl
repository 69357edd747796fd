{{/* The prefix makes any release's name fit for a Service. */}}
{{- define "streamer.name" -}}
{{- $name := .Release.Name | replace "." "-" }}
{{- $name = ternary $name (print "streamer-" $name) (hasPrefix "streamer" $name) }}
{{- if gt (len $name) 52 }}{{ $name = printf "%.43s-%.8s" $name (sha256sum $name) }}{{ end }}
{{- $name }}
{{- end }}

{{- define "streamer.account" -}}
{{ .Values.serviceAccount.name | default (include "streamer.name" .) }}
{{- end }}

{{- define "streamer.tokenSecret" -}}
{{ .Values.secrets.token | default (print (include "streamer.name" .) "-token") }}
{{- end }}

{{- define "streamer.peerHost" -}}
{{ include "streamer.name" . }}-peers.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "streamer.labels" -}}
app.kubernetes.io/name: streamer
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "streamer.engineLabels" -}}
{{ include "streamer.labels" . }}
app.kubernetes.io/component: engine
{{- end }}

{{/* Of the pods that have a daemon. */}}
{{- define "streamer.daemonLabels" -}}
{{ include "streamer.labels" . }}
app.kubernetes.io/component: {{ eq .Values.mode "node" | ternary "daemon" "engine" }}
{{- end }}

{{- define "streamer.metadata" -}}
name: {{ include "streamer.name" . }}
namespace: {{ quote .Release.Namespace }}
labels: {{- include "streamer.labels" . | nindent 2 }}
{{- end }}

{{/* An argument or a variable's value, in which the kubelet is to expand no $(NAME). */}}
{{- define "streamer.text" -}}
{{ replace "$" "$$" . | quote }}
{{- end }}

{{/* One word of a shell script. */}}
{{- define "streamer.word" -}}
'{{ replace "'" "'\\''" . }}'
{{- end }}

{{- define "streamer.mebibytes" -}}
{{ mul (regexFind "[0-9]+" .) (get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (trunc -2 .)) }}
{{- end }}
