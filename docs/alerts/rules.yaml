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
