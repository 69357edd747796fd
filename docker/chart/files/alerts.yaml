# The chart puts the PodMonitor's job, NAMESPACE/NAME, in each selector.
groups:
  - name: streamer
    rules:
      - alert: StreamerDown
        expr: up{job="$job"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The daemon in {{ $labels.pod }} does not answer, or refuses the token."
      - alert: StreamerLoadsFailing
        # A counter appears with its first failure, which `increase` alone would miss.
        expr: >-
          increase(streamer_load_failures_total{job="$job"}[10m]) > 0
          or (streamer_load_failures_total{job="$job"}
          unless streamer_load_failures_total{job="$job"} offset 10m)
        labels: {severity: warning}
        annotations:
          summary: "A load in {{ $labels.pod }} failed with {{ $labels.code }}."
      - alert: StreamerLoadStuck
        expr: >-
          streamer_models{job="$job", state="loading"} > 0
          unless ignoring (state) increase(streamer_loaded_bytes_total{job="$job"}[5m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} has been loading for 30 minutes, and no load has ended."
      - alert: StreamerFollowFailing
        expr: streamer_follow_failing{job="$job"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} in {{ $labels.pod }} cannot get its channel's newest version."
      - alert: StreamerFollowBehind
        expr: streamer_follow_versions_behind{job="$job"} > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} in {{ $labels.pod }} is {{ $value }} versions behind."
      - alert: StreamerEvictingOften
        expr: increase(streamer_events_total{job="$job", event="evicted"}[30m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} keeps evicting models. Its memory budget may be too small."
      - alert: StreamerCredentialsStale
        expr: streamer_credentials_stale{job="$job"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} cannot read its renewed {{ $labels.file }}, and uses the old."
