{{- if eq .Values.mode "node" }}
{{- $name := include "streamer.name" . }}
{{- $folder := printf "/run/streamer/%s/%s" .Release.Namespace .Release.Name }}
{{- $cacheOnHost := and .Values.cache.size (or (not .Values.cache.volume) (hasKey .Values.cache.volume "hostPath")) }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "streamer.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "streamer.daemonLabels" . | nindent 6 }}
  updateStrategy:
    # No surge: the old daemon must give up the socket first.
    rollingUpdate: {maxUnavailable: 10%}
  template:
    {{- include "streamer.pod" (list . "streamer.daemonLabels") | nindent 4 }}
      serviceAccountName: {{ include "streamer.account" . | quote }}
      {{- if .Values.node.chown }}
      initContainers:
        # The kubelet makes a hostPath for root alone, and fsGroup does not apply to it.
        - name: chown
          image: {{ quote .Values.image }}
          command: [chown, "10001:10001", /run/streamer{{ if $cacheOnHost }}, /var/cache/streamer{{ end }}]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 32Mi}
          securityContext:
            runAsUser: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/streamer}
            {{- if $cacheOnHost }}
            - {name: cache, mountPath: /var/cache/streamer}
            {{- end }}
      {{- end }}
      containers:
        - name: streamer
          {{- include "streamer.daemon" . | nindent 10 }}
      volumes:
        - name: socket
          hostPath: {path: {{ $folder }}, type: DirectoryOrCreate}
        {{- include "streamer.daemonVolumes" . | nindent 8 }}
        {{- include "streamer.items" .Values.pod.volumes | indent 8 }}
{{- /* Through a claim, each pod gets its own node's folder and still meets the restricted level. */}}
{{- range prepend .Values.node.namespaces .Release.Namespace | uniq }}
{{- $volume := printf "%s.%s.%s" $name $.Release.Namespace . }}
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ $volume }}
  labels: {{- include "streamer.labels" $ | nindent 4 }}
spec:
  capacity: {storage: 1Mi}
  accessModes: [ReadOnlyMany]
  persistentVolumeReclaimPolicy: Retain
  claimRef: {namespace: {{ quote . }}, name: {{ $name }}}
  hostPath: {path: {{ $folder }}, type: DirectoryOrCreate}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  namespace: {{ quote . }}
  labels: {{- include "streamer.labels" $ | nindent 4 }}
spec:
  accessModes: [ReadOnlyMany]
  storageClassName: ""
  volumeName: {{ $volume }}
  resources:
    requests: {storage: 1Mi}
{{- end }}
{{- end }}
