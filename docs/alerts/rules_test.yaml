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
  alert_rule_test:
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
