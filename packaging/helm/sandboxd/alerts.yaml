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
