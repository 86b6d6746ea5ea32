# For `promtool test rules`: each example alert fires on its fault, and none on a healthy cluster.
rule_files: [../docs/examples/alerts.yaml]
tests:
- input_series:
  - {series: 'flexor_volumes{state="stale"}', values: 0x90 1x90}
  - {series: 'flexor_volumes{state="broken"}', values: 0x90 1x90}
  - {series: 'flexor_driver_calls_total{driver="a/b",call="mount",outcome="success"}', values: 0+1x90 90x90}
  - {series: 'flexor_driver_calls_total{driver="a/b",call="mount",outcome="timeout"}', values: 0x90 1+1x90}
  - {series: flexor_oldest_call_seconds, values: 0x90 60+60x90}
  - {series: 'flexor_live_update_duration_seconds_bucket{le="1.0"}', values: 0+1x90 90x90}
  - {series: 'flexor_live_update_duration_seconds_bucket{le="10.0"}', values: 0+1x181}
  - {series: 'flexor_live_update_duration_seconds_bucket{le="+Inf"}', values: 0+1x181}
  - {series: flexor_live_memory_bytes, values: 10x90 70x90}
  - {series: flexor_live_memory_limit_bytes, values: 100x181}
  - {series: 'flexor_watches{resource="pods",state="failing"}', values: 0x90 1x90}
  - {series: 'flexor_driver_condition{flexdriver="a",condition="Degraded"}', values: 0x90 1x90}
  - {series: 'flexor_driver_condition{flexdriver="b",condition="Progressing"}', values: 0x90 1x90}
  - {series: 'flexor_nodes{state="ready"}', values: 2x90 1x90}
  - {series: 'flexor_nodes{state="unreachable"}', values: 0x90 1x90}
  - {series: 'flexor_volumes{state="unmounting"}', values: 0x90 1x90}
  - {series: 'flexor_provisioning_backlog{kind="claims"}', values: 0x90 1x90}
  - {series: 'flexor_claim_used_bytes{volume="a"}', values: 80x90 95x90}
  - {series: 'flexor_claim_size_bytes{volume="a"}', values: 100x181}
  - {series: 'flexor_storage_used_bytes{class="a"}', values: 70x90 85x90}
  - {series: 'flexor_storage_size_bytes{class="a"}', values: 100x181}
  - {series: flexor_controller_leader, values: 1x90 0x90}
  interval: 1m
  promql_expr_test:
  - {expr: ALERTS, eval_time: 90m, exp_samples: []}
  - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
    eval_time: 180m
    exp_samples: [{labels: '{}', value: 15}]
