groups:
  - name: sandboxd
    rules:
      - alert: SandboxdDown
        expr: up{$RELEASE} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "sandboxd on {{ $labels.host }} does not answer, so its sandboxes are out of reach."
      - alert: SandboxdFailsRollouts
        expr: |
          sum by (host) (rate(sandboxd_events_total{$RELEASE, event=~"lost|commands_overloaded|create_failures"}[10m]))
            > 0.01 * sum by (host) (rate(sandboxd_events_total{$RELEASE, event="creates"}[10m]))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of rollouts on {{ $labels.host }} fail through no fault of their code."
      - alert: SandboxdFull
        expr: sandboxd_queued{$RELEASE} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Creates have been waiting for room on {{ $labels.host }}. Add nodes."
      - alert: SandboxdPoolEmpty
        expr: sandboxd_pool_ready{$RELEASE} == 0 and sandboxd_pool_target{$RELEASE} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Creates of {{ $labels.template }} on {{ $labels.host }} find no warm clone."
      - alert: SandboxdPastTheCliff
        expr: |
          sum by (host) (rate(sandboxd_cause_seconds_total{$RELEASE, cause="run_queue"}[10m]))
            > 0.5 * sum by (host) (rate(sandboxd_cause_seconds_total{$RELEASE, cause="guest"}[10m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Commands on {{ $labels.host }} wait for a CPU over half as long as they run. Lower its density."
      - alert: SandboxdProbesOff
        expr: sandboxd_probes_up{$RELEASE} == 0 and sandboxd_probe_failures_total{$RELEASE} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The probes on {{ $labels.host }} do not load, so timing is partial."
      - alert: SandboxdBacklog
        expr: sandboxd_backlog_seconds{$RELEASE} > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "/run_code requests on {{ $labels.host }} wait over 10 s for their turn, so callers may give up. Add nodes."
      - alert: SandboxdStoreNearlyFull
        expr: |
          sandboxd_store_bytes{$RELEASE, of="free"} < ignoring (of) 0.05 * sandboxd_store_bytes{$RELEASE, of="total"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The store on {{ $labels.host }} has under 5% free. Remove checkpoints, or lower images.cache_size."
      - alert: SandboxdCreatesWaitForBuilds
        expr: |
          sum by (host) (rate(sandboxd_wait_seconds_total{$RELEASE, cause=~"pull|convert|build"}[10m])) > 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Creates on {{ $labels.host }} keep waiting for pulls and builds. Prefetch, or raise images.cache_size."
      - alert: SandboxdBuildsFail
        expr: |
          sum by (host) (increase(sandboxd_build_seconds_count{$RELEASE, outcome="failed"}[30m]))
            > 2 + 0.1 * sum by (host) (increase(sandboxd_build_seconds_count{$RELEASE}[30m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the builds on {{ $labels.host }} fail. `sandboxctl template ls` says why."
      - alert: SandboxdTemplateFailed
        expr: sandboxd_template_failed{$RELEASE} == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The template {{ $labels.template }} has failed on {{ $labels.host }}. `sandboxctl status` says why."
      - alert: SandboxdLeftDraining
        expr: sandboxd_draining{$RELEASE} == 1
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} has refused new sandboxes for two hours. `sandboxctl drain --undo` ends that."
      - alert: SandboxdConfigError
        expr: sandboxd_config_error{$RELEASE} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The config files of {{ $labels.host }} are not all in force. `sandboxctl status` says why."
      - alert: SandboxdPeerOutOfReach
        expr: sum by (host) (sandboxd_fleet_peers{$RELEASE, state!="up"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} cannot reach other hosts of its fleet. See `sandboxctl status --fleet`."
      - alert: SandboxdFleetDnsFails
        expr: sandboxd_fleet_dns_failing{$RELEASE} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} cannot resolve fleet.dns, so it finds no new hosts."
