{{- $hasDaemon := ne .Values.mode "client" }}
{{- if not .Values.serviceAccount.name }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "streamer.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
automountServiceAccountToken: false
{{- end }}
{{- if and $hasDaemon (not .Values.secrets.token) }}
{{- $name := include "streamer.tokenSecret" . }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "streamer.labels" . | nindent 4 }}
data:
  {{- /* An upgrade keeps the token, so that old and new pods are peers. */}}
  token: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "token" (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
{{- if and $hasDaemon .Values.peers.enabled .Values.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "streamer.metadata" . | nindent 2 }}
rules:
  # The slices' names are generated, so no rule can be narrower than the namespace.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "streamer.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "streamer.name" . }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "streamer.account" . | quote }}
    namespace: {{ quote .Release.Namespace }}
{{- end }}
