apiVersion: v2
name: streamer
description: Model weights for an engine's pods, from a sidecar or from one daemon on each node.
version: 0.1.0
kubeVersion: ">=1.29.0-0" # For native sidecars.
