# See docs/reference/deploy.md.

# sidecar: the engine's Deployment, with a daemon in each pod.
# node: a daemon on each node, and the engine's Deployment if it has an image.
# client: only the engine's Deployment, which uses the node daemon of another release.
mode: sidecar

image: streamer:slim
imagePullSecrets: []

# Names, each with its source or its channel: {llama: s3://models/llama}
preload: {}
follow: {}

daemon:
  hostMemory: 20Gi
  allow: []
  host: 0.0.0.0 # "::" in an IPv6 cluster.
  args: []
  env: []
  envFrom: []
  volumeMounts: []
  resources: {} # By default 2 CPUs, and hostMemory plus 2 GiB.

cache:
  size: "" # No cache.
  volume: {} # By default an emptyDir for a sidecar, and a folder of the node's for a node daemon.

peers:
  enabled: true

node:
  namespaces: [] # Each gets a claim on the socket folder, as the release's own does.
  claim: "" # In client mode: the name of that claim.
  chown: true

engine:
  image: ""
  model: "" # By default the only name under preload and follow.
  command:
    - streamer
    - run
    - streamer://$(MODEL)
    - --
    - vllm
    - serve
    - "{}"
    - --load-format=streamer
    - --served-model-name=$(MODEL)
  args: []
  replicas: 1 # null leaves it to an autoscaler.
  port: 8000
  healthPath: /health
  user: 10002
  shm: 2Gi
  token: {secret: "", key: token} # By default the daemon's own token.
  env: []
  envFrom: []
  volumeMounts: []
  resources: {}

# The names of Secrets in the release's namespace.
secrets:
  token: "" # With the key `token`. By default the chart makes one.
  scopedTokens: "" # With the key `tokens.json`, and any files that it names.
  tls: "" # With the keys `tls.crt`, `tls.key` and `ca.crt`.

serviceAccount:
  name: "" # One that exists. By default the chart makes one.
  annotations: {}
rbac:
  create: true

networkPolicy:
  enabled: true
  from: [] # Who else may reach the daemons' port.

monitoring:
  podMonitor: false
  alerts: false
  dashboard: false
  namespace: monitoring # Where Prometheus runs.
  token: {secret: "", key: token} # By default the daemon's own token.
  labels: {}

# For every pod of the release.
pod:
  labels: {}
  annotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""
  volumes: []
