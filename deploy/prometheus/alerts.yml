# docs/operations.md says what each alarm means, and what to do about it.
groups:
  - name: headrace
    rules:
      - alert: HeadraceNotScraped
        expr: up{job="headrace"} == 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "The gateway does not answer, or refuses the key."}

      - alert: HeadraceNotServing
        expr: max by (name) (headrace_alarm{blocking="true", name!="stage_missing"}) == 1
        for: 1m
        labels: {severity: page}
        annotations: {summary: "New requests are not served: {{ $labels.name }}."}

      # A stage without workers is no fault while nothing waits for it, since it may have been scaled to zero.
      - alert: HeadraceStageMissing
        expr: max by (stage) (headrace_workers) == 0 and max by (stage) (headrace_stage_requests) > 0
        for: 5m
        labels: {severity: page}
        annotations: {summary: "Requests wait for {{ $labels.stage }}, which has no worker."}

      - alert: HeadraceDegraded
        expr: max by (name) (headrace_alarm{blocking="false", name!="worker_draining"}) == 1
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "Requests are still served, with the alarm {{ $labels.name }}."}

      # The cleaner keeps the events between 60% and 70%, and refusals begin at 80%.
      - alert: HeadraceStorageFilling
        expr: max by (stream) (headrace_storage_usage_ratio) > 0.75
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "The stream {{ $labels.stream }} is over 75% full."}

      - alert: HeadraceRequestsFailing
        expr: >-
          sum(rate(headrace_endings_total{code=~"internal|timeout|overloaded"}[5m]))
          / sum(rate(headrace_endings_total[5m])) > 0.05
        for: 5m
        labels: {severity: page}
        annotations: {summary: "Over 5% of requests end with an error that is not the caller's."}

      - alert: HeadraceWorkersDying
        expr: sum(increase(headrace_takeovers_total{cause="death"}[15m])) > 0
        labels: {severity: ticket}
        annotations: {summary: "Requests were resumed after a decode worker died. None was lost."}
