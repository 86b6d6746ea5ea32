# Prometheus alert rules. The chart's metrics.prometheusRule installs them for the Prometheus Operator.
groups:
- name: flexor
  rules:
  - alert: FlexorVolumeStale
    expr: flexor_volumes{state="stale"} > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: Volumes on {{ $labels.instance }} no longer follow their sources. `kubectl flexor volumes -A` says why.
  - alert: FlexorVolumeBroken
    expr: flexor_volumes{state="broken"} > 0
    for: 1m
    labels: {severity: critical}
    annotations:
      summary: Volumes on {{ $labels.instance }} have lost their daemon, server or disk. `kubectl flexor volumes -A` says why.
  - alert: FlexorDriverCallsFailing
    expr: |
      sum by (driver, call) (rate(flexor_driver_calls_total{outcome=~"failure|timeout"}[15m]))
        / sum by (driver, call) (rate(flexor_driver_calls_total[15m])) > 0.5
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: Most {{ $labels.call }} calls of {{ $labels.driver }} fail.
  - alert: FlexorCallHangs
    expr: flexor_oldest_call_seconds > 900
    labels: {severity: warning}
    annotations:
      summary: A call on {{ $labels.instance }} has run for more than 15 minutes. `kubectl flexor volumes -A` shows which.
  - alert: FlexorUpdatesSlow
    expr: histogram_quantile(0.99, rate(flexor_live_update_duration_seconds_bucket[15m])) > 1
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: Edits take more than a second to reach live volumes on {{ $labels.instance }}.
  - alert: FlexorLiveMemoryNearlyFull
    # Growth is refused from 0.75.
    expr: flexor_live_memory_bytes / flexor_live_memory_limit_bytes > 0.6
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: '{{ $labels.instance }} will soon refuse new live volumes.'
  - alert: FlexorWatchesFailing
    expr: flexor_watches{state="failing"} > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: '{{ $labels.instance }} cannot watch {{ $labels.resource }}.'
  - alert: FlexorDriverDegraded
    expr: max by (flexdriver) (flexor_driver_condition{condition="Degraded"}) == 1
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: See `kubectl describe flexdriver {{ $labels.flexdriver }}`.
  - alert: FlexorRolloutSlow
    expr: max by (flexdriver) (flexor_driver_condition{condition="Progressing"}) == 1
    for: 1h
    labels: {severity: warning}
    annotations:
      summary: '{{ $labels.flexdriver }} has been rolling out, or waiting to be deleted, for an hour.'
  - alert: FlexorNodeNotReady
    expr: flexor_nodes{state!="ready"} > 0
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: Some nodes have no working agent, so their live volumes are frozen. See `kubectl get flexnodes`.
  - alert: FlexorVolumeStuck
    expr: flexor_volumes{state="unmounting"} > 0
    for: 30m
    labels: {severity: warning}
    annotations:
      summary: Volumes cannot leave {{ $labels.instance }}. `kubectl flexor volumes -A` says why.
  - alert: FlexorProvisioningStuck
    expr: flexor_provisioning_backlog > 0
    for: 1h
    labels: {severity: warning}
    annotations:
      summary: Some {{ $labels.kind }} have waited for an hour. See the events of Pending claims and of Released volumes.
  - alert: FlexorClaimNearlyFull
    expr: flexor_claim_used_bytes / flexor_claim_size_bytes > 0.9
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: The claim of {{ $labels.volume }} has used 90% of its size. `kubectl flexor claims -A -o wide` names it.
  - alert: FlexorStorageNearlyFull
    expr: flexor_storage_used_bytes / flexor_storage_size_bytes > 0.8
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: The disk or pool of the class {{ $labels.class }} on {{ $labels.instance }} is 80% full.
  - alert: FlexorHasNoLeader
    expr: absent(flexor_controller_leader == 1)
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: No controller leads, so volumes are not attached and drivers do not roll out.
