# A sidecar that holds the weights on the application's own GPU (see docs/reference/deploy.md).
# A device plugin would give each container a card of its own; a DRA claim gives both the same.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: streamer-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.nvidia.com}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shared-gpu
spec:
  replicas: 1
  selector:
    matchLabels: {app: shared-gpu}
  template:
    metadata:
      labels: {app: shared-gpu}
    spec:
      automountServiceAccountToken: false
      # A Service named `streamer` or `vllm` would set STREAMER_PORT or VLLM_PORT to tcp://...
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: streamer-gpu}
      initContainers:
        - name: streamer
          image: streamer:cuda
          restartPolicy: Always
          args:
            - serve
            # The kubelet cannot probe loopback, and binding beyond it takes a token.
            - --host=0.0.0.0
            - --token-file=/etc/streamer/token
            - --preload=model=hf://Qwen/Qwen2.5-7B-Instruct
            - --allow=hf://Qwen
            - --host-memory=20Gi
            - --gpu-memory=18Gi
            - --cache-dir=/var/cache/streamer
            - --cache-size=40Gi
          ports:
            - {name: streamer, containerPort: 8470}
          startupProbe:
            # Loaded: the application attaches by name as soon as it starts.
            httpGet: {path: /readyz, port: streamer}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            httpGet: {path: /healthz, port: streamer}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: streamer}
            timeoutSeconds: 5
          resources:
            # Resident weights count against this container, whoever maps them.
            requests: {cpu: "2", memory: 22Gi}
            limits: {memory: 22Gi}
            claims: [{name: gpu}]
          securityContext:
            runAsUser: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/streamer}
            - {name: token, mountPath: /etc/streamer, readOnly: true}
            - {name: cache, mountPath: /var/cache/streamer}
      containers:
        - name: app
          image: streamer:cuda # Your application goes here.
          command:
            - python3
            - -c
            - import signal, streamer; weights = streamer.Client().attach("model"); signal.pause()
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
            claims: [{name: gpu}]
          env:
            - {name: STREAMER_TOKEN_FILE, value: /etc/streamer/token}
          securityContext:
            runAsUser: 10002
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/streamer}
            - {name: token, mountPath: /etc/streamer, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: token
          secret: {secretName: streamer-token, defaultMode: 288} # 0440
        - name: socket
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        - name: scratch
          emptyDir: {}
        - name: cache
          emptyDir: {sizeLimit: 45Gi}
