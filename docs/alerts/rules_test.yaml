# Unit tests for `promtool test rules`. In each, ships are in trouble and harbors are not, or only briefly.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
- interval: 1m
  input_series:
  - {series: 'crowsnest_ready{resource="ships"}', values: 0x10}
  - {series: 'crowsnest_ready{resource="harbors"}', values: 1 1 1 1 0 0 0 1}
  - {series: 'crowsnest_unreadable_objects{resource="ships"}', values: 2x10}
  - {series: 'crowsnest_unreadable_objects{resource="harbors"}', values: 0 0 0 0 1 1 1 0}
  - {series: 'crowsnest_behind{resource="ships"}', values: 1x10}
  - {series: 'crowsnest_behind{resource="harbors"}', values: 0 0 0 0 1 1 1 0}
  alert_rule_test:
  - eval_time: 6m
    alertname: CrowsnestCacheInDoubt
    exp_alerts:
    - exp_labels: {severity: warning, resource: ships}
      exp_annotations: {summary: 'The cache of ships cannot show that it is current. The status view says why.'}
  - eval_time: 6m
    alertname: CrowsnestCacheNotReady
    exp_alerts:
    - exp_labels: {severity: critical, resource: ships}
      exp_annotations: {summary: 'The cache of ships cannot be filled, so its watches and large lists get 429.'}
  - eval_time: 6m
    alertname: CrowsnestUnreadableObjects
    exp_alerts:
    - exp_labels: {severity: critical, resource: ships}
      exp_annotations: {summary: 'Stored ships cannot be decrypted or decoded. The log names a key.'}

- interval: 1m
  input_series:
  - {series: 'crowsnest_rebuilds_total{resource="ships",cause="restored"}', values: _x20 1x29 2x30}
  - {series: 'crowsnest_rebuilds_total{resource="harbors",cause="restored"}', values: _x20 0x60}
  alert_rule_test:
  - eval_time: 21m
    alertname: CrowsnestCacheRebuilt
    exp_alerts: &rebuilt
    - exp_labels: {severity: warning, resource: ships, cause: restored}
      exp_annotations: {summary: 'The cache of ships was rebuilt (restored), and its clients had to list again.'}
  - {eval_time: 45m, alertname: CrowsnestCacheRebuilt, exp_alerts: []}
  - {eval_time: 52m, alertname: CrowsnestCacheRebuilt, exp_alerts: *rebuilt}
  - {eval_time: 75m, alertname: CrowsnestCacheRebuilt, exp_alerts: []}

- interval: 1m
  input_series:
  - {series: 'crowsnest_fallback_scans_total{resource="ships"}', values: 0+3x20}
  - {series: 'crowsnest_fallback_scans_total{resource="harbors"}', values: 0x13 50x6}
  - {series: 'crowsnest_refusals_total{resource="ships",reason="watchers"}', values: 0+3x20}
  - {series: 'crowsnest_refusals_total{resource="harbors",reason="not_ready"}', values: 0x13 50x6}
  - {series: 'crowsnest_watchers{resource="ships",state="lagging"}', values: 1x20}
  - {series: 'crowsnest_watchers{resource="harbors",state="lagging"}', values: 0x13 9x6}
  - {series: 'crowsnest_watchers{resource="harbors",state="live"}', values: 100x20}
  alert_rule_test:
  - eval_time: 16m
    alertname: CrowsnestCacheBehindEtcd
    exp_alerts:
    - exp_labels: {severity: warning, resource: ships}
      exp_annotations: {summary: 'The cache of ships is behind, so its lists go to etcd.'}
  - eval_time: 16m
    alertname: CrowsnestRefusingRequests
    exp_alerts:
    - exp_labels: {severity: warning, resource: ships, reason: watchers}
      exp_annotations: {summary: 'Requests for ships keep getting 429 (watchers).'}
  - eval_time: 16m
    alertname: CrowsnestWatchersLagging
    exp_alerts:
    - exp_labels: {severity: info, resource: ships, state: lagging}
      exp_annotations: {summary: 'Clients read their watches of ships too slowly, and may get 410.'}

- interval: 1m
  input_series:
  - {series: 'crowsnest_shared_mismatches_total{resource="ships"}', values: 0x4 1x60}
  - {series: 'crowsnest_shared_mismatches_total{resource="harbors"}', values: 0x65}
  - {series: 'crowsnest_packing_mismatches_total{resource="ships"}', values: 1x65}
  - {series: 'crowsnest_packing_mismatches_total{resource="harbors"}', values: 0x65}
  - {series: 'crowsnest_reduced{resource="ships",mode="unpacked"}', values: 1x20}
  - {series: 'crowsnest_reduced{resource="ships",mode="no_compaction"}', values: 1x20}
  - {series: 'crowsnest_reduced{resource="harbors",mode="no_compaction"}', values: 2x20}
  - {series: 'crowsnest_reduced{resource="harbors",mode="no_progress"}', values: 0x13 1x6}
  - {series: 'crowsnest_backfills_total{resource="ships",result="failed"}', values: _x4 1x29 2x30}
  - {series: 'crowsnest_backfills_total{resource="harbors",result="partial"}', values: _x4 1x29 2x30}
  alert_rule_test:
  - {eval_time: 3m, alertname: CrowsnestSharedBytesMismatch, exp_alerts: []}
  - eval_time: 60m
    alertname: CrowsnestSharedBytesMismatch
    exp_alerts:
    - exp_labels: {severity: warning, resource: ships}
      exp_annotations: {summary: 'Shared bytes of ships differed from the encoder''s, so each list is encoded anew.'}
  - eval_time: 60m
    alertname: CrowsnestPackingMismatch
    exp_alerts:
    - exp_labels: {severity: critical, resource: ships}
      exp_annotations: {summary: 'Packing of ships failed a check. Restart with --crowsnest-packing=false.'}
  - eval_time: 16m
    alertname: CrowsnestReducedMode
    exp_alerts:
    - exp_labels: {severity: warning, mode: no_compaction}
      exp_annotations: {summary: 'Resources in the reduced mode no_compaction: 2. The status view says why.'}
  - eval_time: 5m
    alertname: CrowsnestBackfillFailed
    exp_alerts: &backfill
    - exp_labels: {severity: info, resource: ships, result: failed}
      exp_annotations: {summary: 'The history of ships could not be read from etcd, so clients listed again after a restart.'}
  - {eval_time: 30m, alertname: CrowsnestBackfillFailed, exp_alerts: []}
  - {eval_time: 36m, alertname: CrowsnestBackfillFailed, exp_alerts: *backfill}

- interval: 1m
  input_series:
  - {series: 'crowsnest_build_info{job="ships",instance="a",version="v1"}', values: 1x130}
  - {series: 'crowsnest_build_info{job="ships",instance="b",version="v2"}', values: 1x130}
  - {series: 'crowsnest_build_info{job="harbors",instance="a",version="v1"}', values: 1x30 stale}
  - {series: 'crowsnest_build_info{job="harbors",instance="a",version="v2"}', values: _x31 1x99}
  - {series: 'crowsnest_build_info{job="harbors",instance="b",version="v2"}', values: 1x130}
  alert_rule_test:
  - {eval_time: 20m, alertname: CrowsnestMixedVersions, exp_alerts: []}
  - eval_time: 125m
    alertname: CrowsnestMixedVersions
    exp_alerts:
    - exp_labels: {severity: info, job: ships}
      exp_annotations: {summary: 'Replicas of ships run 2 different builds. A rollout may be stuck.'}
