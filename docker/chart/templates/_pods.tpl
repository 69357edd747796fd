{{/* The start of a pod's template. It takes the root, and the name of the pod's labels. */}}
{{- define "streamer.pod" -}}
{{- $root := first . }}{{ $pod := $root.Values.pod -}}
metadata:
  labels: {{- merge (include (last .) $root | fromYaml) $pod.labels | toYaml | nindent 4 }}
  annotations: {{ toJson $pod.annotations }}
spec:
  # Only the daemon's container gets the API's token.
  automountServiceAccountToken: false
  # A Service named `streamer` or `vllm` would set STREAMER_PORT or VLLM_PORT to tcp://...
  enableServiceLinks: false
  imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
  securityContext:
    runAsNonRoot: true
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  {{- range $key, $value := omit $pod "labels" "annotations" "volumes" }}
  {{- if $value }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
{{- end }}

{{- define "streamer.confined" -}}
securityContext:
  runAsUser: {{ int . }}
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "streamer.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* The fields of the daemon's container. */}}
{{- define "streamer.daemon" -}}
{{- $daemon := .Values.daemon }}{{ $secrets := .Values.secrets }}
{{- $scheme := empty $secrets.tls | ternary "HTTP" "HTTPS" -}}
image: {{ quote .Values.image }}
args:
  - serve
  - {{ print "--host=" $daemon.host | quote }}
  - --socket=/run/streamer/attach.sock
  - --token-file=/etc/streamer/token/token
  - --host-memory={{ $daemon.hostMemory }}
  - --state-dir=/var/lib/streamer
  {{- range $flag := list "preload" "follow" }}
  {{- range $name, $source := get $.Values $flag }}
  - {{ printf "--%s=%s=%s" $flag $name $source | include "streamer.text" }}
  {{- end }}
  {{- end }}
  {{- range $daemon.allow }}
  - {{ print "--allow=" . | include "streamer.text" }}
  {{- end }}
  {{- with .Values.cache.size }}
  - --cache-dir=/var/cache/streamer
  - --cache-size={{ . }}
  {{- end }}
  {{- if .Values.peers.enabled }}
  - --peer={{ lower $scheme }}://{{ include "streamer.peerHost" . }}:8470
  {{- end }}
  {{- if $secrets.scopedTokens }}
  - --tokens-file=/etc/streamer/scoped/tokens.json
  {{- end }}
  {{- if $secrets.tls }}
  - --tls-cert=/etc/streamer/tls/tls.crt
  - --tls-key=/etc/streamer/tls/tls.key
  {{- if .Values.peers.enabled }}
  - --peer-ca=/etc/streamer/tls/ca.crt
  {{- end }}
  {{- end }}
  {{- range $daemon.args }}
  - {{ quote . }}
  {{- end }}
env:
  # For `kubectl exec ... streamer ls`.
  - {name: STREAMER_URL, value: "unix:///run/streamer/attach.sock"}
  - {name: STREAMER_TOKEN_FILE, value: /etc/streamer/token/token}
  {{- include "streamer.items" $daemon.env | indent 2 }}
envFrom: {{ toJson $daemon.envFrom }}
ports:
  - {name: streamer, containerPort: 8470}
startupProbe:
  # Listening, not loaded: the engine's container starts while the weights arrive.
  httpGet: {path: /healthz, port: streamer, scheme: {{ $scheme }}}
  periodSeconds: 1
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /healthz, port: streamer, scheme: {{ $scheme }}}
  timeoutSeconds: 5
readinessProbe:
  httpGet: {path: /readyz, port: streamer, scheme: {{ $scheme }}}
  periodSeconds: 2
  timeoutSeconds: 5
{{- /* Resident weights count against this container, whoever maps them. */}}
{{- $memory := print (add (include "streamer.mebibytes" $daemon.hostMemory) 2048) "Mi" }}
{{- $resources := dict "requests" (dict "cpu" "2" "memory" $memory) "limits" (dict "memory" $memory) }}
resources: {{ $daemon.resources | default $resources | toJson }}
{{ include "streamer.confined" 10001 }}
# No Secret has a subPath, which would keep the kubelet from renewing its files.
volumeMounts:
  - {name: socket, mountPath: /run/streamer}
  - {name: state, mountPath: /var/lib/streamer}
  - {name: token, mountPath: /etc/streamer/token, readOnly: true}
  {{- if $secrets.scopedTokens }}
  - {name: scoped, mountPath: /etc/streamer/scoped, readOnly: true}
  {{- end }}
  {{- if $secrets.tls }}
  - {name: tls, mountPath: /etc/streamer/tls, readOnly: true}
  {{- end }}
  {{- if .Values.cache.size }}
  - {name: cache, mountPath: /var/cache/streamer}
  {{- end }}
  {{- if .Values.peers.enabled }}
  - {name: account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
  {{- end }}
  {{- include "streamer.items" $daemon.volumeMounts | indent 2 }}
{{- end }}

{{/* All of the daemon's volumes but the socket's. */}}
{{- define "streamer.daemonVolumes" -}}
- name: state
  emptyDir:
    medium: Memory
    sizeLimit: {{ add (include "streamer.mebibytes" .Values.daemon.hostMemory) 1024 }}Mi
{{- $secrets := .Values.secrets }}
{{- range $name, $secret := dict "token" (include "streamer.tokenSecret" .) "scoped" $secrets.scopedTokens "tls" $secrets.tls }}
{{- if $secret }}
- name: {{ $name }}
  secret: {secretName: {{ quote $secret }}, defaultMode: 288} # 0440
{{- end }}
{{- end }}
{{- if .Values.cache.size }}
{{- if .Values.cache.volume }}
- {{ merge (dict "name" "cache") .Values.cache.volume | toJson }}
{{- else if eq .Values.mode "node" }}
- name: cache
  hostPath:
    path: /var/cache/streamer/{{ .Release.Namespace }}/{{ .Release.Name }}
    type: DirectoryOrCreate
{{- else }}
- name: cache
  # With room to spare, since the kubelet evicts a pod that passes the limit.
  emptyDir: {sizeLimit: {{ div (mul (include "streamer.mebibytes" .Values.cache.size) 9) 8 | add 64 }}Mi}
{{- end }}
{{- end }}
{{- if .Values.peers.enabled }}
- name: account
  projected:
    sources:
      - serviceAccountToken: {path: token}
      - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
      - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
{{- end }}
{{- end }}

{{/*
A script that runs its arguments once the node's daemon has the model. It takes the root and the
model's name. An init container would not run again for an engine that restarts after an eviction.
*/}}
{{- define "streamer.beforeEngine" -}}
{{- $values := (first .).Values }}{{ $model := last . }}{{ $must := "" -}}
trap 'exit 143' TERM
{{- if eq $values.mode "client" }}
{{- range $name, $source := $values.preload }}
streamer load --device=cpu --name={{ include "streamer.word" $name }} -- {{ include "streamer.word" $source }}
{{- end }}
{{- range $name, $channel := $values.follow }}
{{- $name = include "streamer.word" $name }}{{ $channel = include "streamer.word" $channel }}
{{- /* To ask again for a name that follows would undo its rollback. */}}
streamer ready --channel={{ $channel }} -- {{ $name }} 2>/dev/null ||
  streamer load --device=cpu --follow --name={{ $name }} -- {{ $channel }}
{{- end }}
{{- else if hasKey $values.preload $model }}
{{- /* In an upgrade, this node's daemon may still have the name from the source before. */}}
{{- $must = get $values.preload $model | include "streamer.word" | print " --source=" }}
{{- end }}
{{- if hasKey $values.follow $model }}
{{- $must = get $values.follow $model | include "streamer.word" | print " --channel=" }}
{{- end }}
until streamer ready{{ $must }} -- {{ include "streamer.word" $model }}; do sleep 2; done
exec "$@"
{{- end }}
