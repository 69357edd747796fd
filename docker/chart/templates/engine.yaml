{{- $engine := .Values.engine }}{{ $mode := .Values.mode }}
{{- $names := concat (keys .Values.preload) (keys .Values.follow) | sortAlpha }}
{{- if ne (len $names) (len (uniq $names)) }}
{{- fail "a name is under both preload and follow; give it once" }}
{{- end }}
{{- if or $engine.image (ne $mode "node") }}
{{- $model := $engine.model }}
{{- if and (not $model) (eq (len $names) 1) }}{{ $model = first $names }}{{ end }}
{{- if and (eq $mode "sidecar") (not $names) }}
{{- fail "the sidecar has no model; set preload.NAME=SOURCE or follow.NAME=CHANNEL" }}
{{- else if not $model }}
{{- fail "set engine.model to the name that the engine serves" }}
{{- else if and (eq $mode "sidecar") (not (has $model $names)) }}
{{- fail "engine.model must be one of the names under preload and follow" }}
{{- else if and (eq $mode "client") (not (and .Values.node.claim $engine.token.secret)) }}
{{- fail "client mode needs node.claim and engine.token.secret, from whoever runs the node daemon" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "streamer.metadata" . | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" $engine.replicas) }}
  replicas: {{ int $engine.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "streamer.engineLabels" . | nindent 6 }}
  template:
    {{- include "streamer.pod" (list . "streamer.engineLabels") | nindent 4 }}
      {{- if ne $mode "node" }}
      serviceAccountName: {{ include "streamer.account" . | quote }}
      {{- end }}
      {{- if eq $mode "sidecar" }}
      initContainers:
        - name: streamer
          restartPolicy: Always
          {{- include "streamer.daemon" . | nindent 10 }}
      {{- end }}
      containers:
        - name: engine
          image: {{ required "set engine.image to an image that has the engine and streamer" $engine.image | quote }}
          command:
            {{- if ne $mode "sidecar" }}
            - sh
            - -ec
            - {{ include "streamer.beforeEngine" (list . $model) | include "streamer.text" }}
            - sh
            {{- end }}
            {{- include "streamer.items" $engine.command | indent 12 }}
          args: {{ toJson $engine.args }}
          env:
            - {name: MODEL, value: {{ include "streamer.text" $model }}}
            - {name: STREAMER_URL, value: "unix:///run/streamer/attach.sock"}
            - {name: STREAMER_TOKEN_FILE, value: /etc/streamer/token/token}
            {{- include "streamer.items" $engine.env | indent 12 }}
          envFrom: {{ toJson $engine.envFrom }}
          ports:
            - {name: http, containerPort: {{ int $engine.port }}}
          readinessProbe:
            httpGet: {path: {{ quote $engine.healthPath }}, port: http}
            timeoutSeconds: 5
          resources: {{ toJson $engine.resources }}
          {{- include "streamer.confined" $engine.user | nindent 10 }}
          volumeMounts:
            # Read-only, so that no client can put a socket of its own in the daemon's place.
            - {name: socket, mountPath: /run/streamer, readOnly: true}
            - {name: engine-token, mountPath: /etc/streamer/token, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- include "streamer.items" $engine.volumeMounts | indent 12 }}
      volumes:
        - name: socket
          {{- if eq $mode "sidecar" }}
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        {{- include "streamer.daemonVolumes" . | nindent 8 }}
          {{- else }}
          persistentVolumeClaim:
            claimName: {{ eq $mode "client" | ternary .Values.node.claim (include "streamer.name" .) | quote }}
            readOnly: true
          {{- end }}
        - name: engine-token
          secret:
            secretName: {{ $engine.token.secret | default (include "streamer.tokenSecret" .) | quote }}
            items: [{key: {{ quote $engine.token.key }}, path: token}]
            defaultMode: 288 # 0440
        - name: scratch
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $engine.shm }}}
        {{- include "streamer.items" .Values.pod.volumes | indent 8 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "streamer.metadata" . | nindent 2 }}
spec:
  selector: {{- include "streamer.engineLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int $engine.port }}, targetPort: http}
{{- end }}
