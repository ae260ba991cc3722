# Prometheus alert rules for a server that runs on Crowsnest. Add this file to rule_files.
# What to do about each alert is in ../operations.md. `make alerts-test` checks them.
groups:
- name: crowsnest
  rules:
  - alert: CrowsnestCacheNotReady
    expr: crowsnest_ready == 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: 'The cache of {{ $labels.resource }} cannot be filled, so its watches and large lists get 429.'

  - alert: CrowsnestUnreadableObjects
    expr: crowsnest_unreadable_objects > 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: 'Stored {{ $labels.resource }} cannot be decrypted or decoded. The log names a key.'

  # The second half catches a rebuild that came before the first scrape.
  - alert: CrowsnestCacheRebuilt
    expr: |
      increase(crowsnest_rebuilds_total[15m]) > 0
      or (crowsnest_rebuilds_total > 0 unless crowsnest_rebuilds_total offset 15m)
    labels: {severity: warning}
    annotations:
      summary: 'The cache of {{ $labels.resource }} was rebuilt ({{ $labels.cause }}), and its clients had to list again.'

  - alert: CrowsnestCacheBehindEtcd
    expr: rate(crowsnest_fallback_scans_total[5m]) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: 'The cache of {{ $labels.resource }} is behind, so its lists go to etcd.'

  # Unlike the one above, this needs no lists: watchers alone go stale too.
  - alert: CrowsnestCacheInDoubt
    expr: crowsnest_behind > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: 'The cache of {{ $labels.resource }} cannot show that it is current. The status view says why.'

  - alert: CrowsnestRefusingRequests
    expr: rate(crowsnest_refusals_total[5m]) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: 'Requests for {{ $labels.resource }} keep getting 429 ({{ $labels.reason }}).'

  - alert: CrowsnestWatchersLagging
    expr: crowsnest_watchers{state="lagging"} > 0
    for: 15m
    labels: {severity: info}
    annotations:
      summary: 'Clients read their watches of {{ $labels.resource }} too slowly, and may get 410.'

  # It lasts until the server restarts, and so does the alert.
  - alert: CrowsnestSharedBytesMismatch
    expr: crowsnest_shared_mismatches_total > 0
    labels: {severity: warning}
    annotations:
      summary: 'Shared bytes of {{ $labels.resource }} differed from the encoder''s, so each list is encoded anew.'

  - alert: CrowsnestPackingMismatch
    expr: crowsnest_packing_mismatches_total > 0
    labels: {severity: critical}
    annotations:
      summary: 'Packing of {{ $labels.resource }} failed a check. Restart with --crowsnest-packing=false.'

  # A mode often holds for all resources at once, so they make one alert. "unpacked" is either
  # the operator's choice, or covered by the alert above.
  - alert: CrowsnestReducedMode
    expr: count without (group, resource) (crowsnest_reduced{mode!="unpacked"} > 0)
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: 'Resources in the reduced mode {{ $labels.mode }}: {{ $value }}. The status view says why.'

  # Backfills run just after a start, often before the first scrape.
  - alert: CrowsnestBackfillFailed
    expr: |
      increase(crowsnest_backfills_total{result="failed"}[15m]) > 0
      or (crowsnest_backfills_total{result="failed"} > 0 unless crowsnest_backfills_total{result="failed"} offset 15m)
    labels: {severity: info}
    annotations:
      summary: 'The history of {{ $labels.resource }} could not be read from etcd, so clients listed again after a restart.'

  - alert: CrowsnestMixedVersions
    expr: count by (job) (count by (job, version, apiserver_version) (crowsnest_build_info)) > 1
    for: 2h
    labels: {severity: info}
    annotations:
      summary: 'Replicas of {{ $labels.job }} run {{ $value }} different builds. A rollout may be stuck.'
