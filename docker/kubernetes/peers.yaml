# Replicas that take the weights from one another rather than from the origin
# (see docs/guides/kubernetes.md).
apiVersion: v1
kind: Service
metadata:
  name: streamer-peers
spec:
  clusterIP: None
  # A sidecar can serve its weights long before vLLM makes the pod ready.
  publishNotReadyAddresses: true
  selector: {app: vllm-peers}
  ports:
    - {name: streamer, port: 8470}
---
# The token travels in plain HTTP, so only the peers may reach the daemons.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: streamer-peers
spec:
  podSelector:
    matchLabels: {app: vllm-peers}
  ingress:
    - ports: [{port: 8000}]
    - ports: [{port: 8470}]
      from:
        - podSelector:
            matchLabels: {app: vllm-peers}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-peers
spec:
  # Pods that start together share one copy from the origin:
  #   kubectl scale deployment vllm-peers --replicas=3
  replicas: 1
  selector:
    matchLabels: {app: vllm-peers}
  template:
    metadata:
      labels: {app: vllm-peers}
    spec:
      automountServiceAccountToken: false
      # A Service named `streamer` or `vllm` would set STREAMER_PORT or VLLM_PORT to tcp://...
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: streamer
          image: streamer:host
          restartPolicy: Always
          args:
            - serve
            # The kubelet cannot probe loopback, and binding beyond it takes a token.
            - --host=0.0.0.0
            - --token-file=/etc/streamer/token
            - --preload=model=hf://Qwen/Qwen2.5-7B-Instruct
            - --allow=hf://Qwen
            - --host-memory=20Gi
            - --state-dir=/var/lib/streamer
            - --peer=http://streamer-peers:8470
          ports:
            - {name: streamer, containerPort: 8470}
          startupProbe:
            # Listening, not loaded: vLLM starts up while the weights arrive.
            httpGet: {path: /healthz, port: streamer}
            periodSeconds: 1
            failureThreshold: 120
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
          securityContext:
            runAsUser: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/streamer}
            - {name: token, mountPath: /etc/streamer, readOnly: true}
            - {name: state, mountPath: /var/lib/streamer}
      containers:
        - name: vllm
          image: streamer-vllm:local
          command: [vllm, serve, Qwen/Qwen2.5-7B-Instruct]
          args:
            - --load-format=streamer
            - '--model-loader-extra-config={"via": "http://127.0.0.1:8470"}'
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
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
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: token
          secret: {secretName: streamer-token, defaultMode: 288} # 0440
        - name: socket
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        - name: scratch
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: state
          emptyDir: {medium: Memory, sizeLimit: 21Gi}
