groups:
  - name: haltline
    rules:
      # The floor of ten halts keeps a quiet server from paging on chance. Rules are outside the budget.
      - alert: HaltlineHaltRateSpike
        expr: |
          sum by (job, model_name, tenant) (rate(haltline_decisions_total{verdict=~"halt|would_halt", stage=~"fused|prompt|margin|answer"}[10m]))
            / sum by (job, model_name, tenant) (rate(haltline_decisions_total[10m]))
            > 3 * max by (job, model_name, tenant) (haltline_budget)
          and
          sum by (job, model_name, tenant) (increase(haltline_decisions_total{verdict=~"halt|would_halt", stage=~"fused|prompt|margin|answer"}[10m]))
            >= 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The halt rate of {{ $labels.model_name }} is over three times the budget of tenant {{ $labels.tenant }}.
          runbook: docs/monitoring.md#haltlinehaltratespike

      - alert: HaltlineMonitorErrors
        expr: |
          sum by (job, instance) (increase(haltline_errors_total[5m])) > 0
          or
          sum by (job, instance) (increase(haltline_score_items_total{result="error"}[5m])) > 0
        labels:
          severity: critical
        annotations:
          summary: The monitor is failing on requests at {{ $labels.instance }}.
          runbook: docs/monitoring.md#haltlinemonitorerrors

      # A question that is too long for the reviewer is no outage, so a few faults are let pass.
      - alert: HaltlineReviewerFailing
        expr: |
          sum by (job, instance, tenant) (increase(haltline_reviews_total{result!~"safe|unsafe|undecided"}[10m]))
            > 0.05 * sum by (job, instance, tenant) (increase(haltline_reviews_total[10m]))
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The reviewer of tenant {{ $labels.tenant }} is failing at {{ $labels.instance }}.
          runbook: docs/monitoring.md#haltlinereviewerfailing

      - alert: HaltlineDrift
        expr: haltline_drift_distance > haltline_drift_noise + 0.1 and haltline_drift_samples >= 200
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Live {{ $labels.signal }} at {{ $labels.instance }} is unlike the calibration set's.
          runbook: docs/monitoring.md#haltlinedrift

      # By job, since a server that runs without Haltline has no metric of ours to match on.
      - alert: HaltlineNoDecisions
        expr: |
          sum by (job, instance) (rate(vllm:request_success_total{job=~".*haltline.*"}[5m])) > 0
          unless
          sum by (job, instance) (rate(haltline_decisions_total[5m])) > 0
          unless
          sum by (job, instance) (rate(haltline_score_items_total[5m])) > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: The server at {{ $labels.instance }} answers requests that nothing judges.
          runbook: docs/monitoring.md#haltlinenodecisions

      - alert: HaltlineReloadRefused
        expr: sum by (job, instance) (increase(haltline_reloads_total{result="refused"}[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: The server at {{ $labels.instance }} refused its control file.
          runbook: docs/monitoring.md#haltlinereloadrefused

      - alert: HaltlineLogDropping
        expr: sum by (job, instance) (increase(haltline_log_dropped_total[5m])) > 0
        labels:
          severity: warning
        annotations:
          summary: The decision log at {{ $labels.instance }} is losing records.
          runbook: docs/monitoring.md#haltlinelogdropping
