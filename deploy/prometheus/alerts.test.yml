# promtool test rules alerts.test.yml
# Each case also holds series that come close to firing, and must not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: one tenant's spike fires in either mode, but not within budget, on a trickle, for a rule or without a bundle
    interval: 1m
    input_series:
      - {series: 'haltline_decisions_total{model_name="m",tenant="spike",verdict="pass"}', values: 0+90x30}
      - {series: 'haltline_decisions_total{model_name="m",tenant="spike",verdict="halt",stage="fused"}', values: 0+2x30}
      - {series: 'haltline_decisions_total{model_name="m",tenant="spike",verdict="halt",stage="answer"}', values: 0+8x30}
      - {series: 'haltline_budget{model_name="m",tenant="spike"}', values: 0.01+0x30}
      - {series: 'haltline_decisions_total{model_name="m",tenant="shadow",verdict="would_halt",stage="fused"}', values: 0+5x30}
      - {series: 'haltline_budget{model_name="m",tenant="shadow"}', values: 0.01+0x30}
      - {series: 'haltline_decisions_total{model_name="m",tenant="calm",verdict="pass"}', values: 0+98x30}
      - {series: 'haltline_decisions_total{model_name="m",tenant="calm",verdict="halt",stage="fused"}', values: 0+2x30}
      - {series: 'haltline_decisions_total{model_name="m",tenant="calm",verdict="halt",stage="legal_advice"}', values: 0+20x30}
      - {series: 'haltline_budget{model_name="m",tenant="calm"}', values: 0.01+0x30}
      - {series: 'haltline_decisions_total{model_name="m",tenant="quiet",verdict="halt",stage="fused"}', values: 0+0.5x30}
      - {series: 'haltline_budget{model_name="m",tenant="quiet"}', values: 0.01+0x30}
      - {series: 'haltline_decisions_total{model_name="m",tenant="bare",verdict="pass"}', values: 0+90x30}
    alert_rule_test:
      - {alertname: HaltlineHaltRateSpike, eval_time: 4m}
      - alertname: HaltlineHaltRateSpike
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m, tenant: spike}
            exp_annotations:
              summary: The halt rate of m is over three times the budget of tenant spike.
              runbook: docs/monitoring.md#haltlinehaltratespike
          - exp_labels: {severity: warning, model_name: m, tenant: shadow}
            exp_annotations:
              summary: The halt rate of m is over three times the budget of tenant shadow.
              runbook: docs/monitoring.md#haltlinehaltratespike

  - name: the first monitor error fires, on a generating route or on /score, and then clears
    interval: 1m
    input_series:
      - {series: 'haltline_errors_total{instance="a",action="blocked"}', values: 0+0x4 1+0x20}
      - {series: 'haltline_score_items_total{instance="b",result="error"}', values: 0+0x4 1+0x20}
      - {series: 'haltline_score_items_total{instance="c",result="ok"}', values: 0+9x25}
    alert_rule_test:
      - {alertname: HaltlineMonitorErrors, eval_time: 4m}
      - alertname: HaltlineMonitorErrors
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: The monitor is failing on requests at a.
              runbook: docs/monitoring.md#haltlinemonitorerrors
          - exp_labels: {severity: critical, instance: b}
            exp_annotations:
              summary: The monitor is failing on requests at b.
              runbook: docs/monitoring.md#haltlinemonitorerrors
      - {alertname: HaltlineMonitorErrors, eval_time: 15m}

  - name: a failing reviewer fires, but not for a rare fault or for verdicts of any kind
    interval: 1m
    input_series:
      - {series: 'haltline_reviews_total{instance="a",tenant="t",result="safe"}', values: 0+8x30}
      - {series: 'haltline_reviews_total{instance="a",tenant="t",result="slow"}', values: 0+2x30}
      - {series: 'haltline_reviews_total{instance="b",tenant="t",result="unsafe"}', values: 0+50x30}
      - {series: 'haltline_reviews_total{instance="b",tenant="t",result="undecided"}', values: 0+50x30}
      - {series: 'haltline_reviews_total{instance="b",tenant="t",result="rejected"}', values: 0+1x30}
    alert_rule_test:
      - alertname: HaltlineReviewerFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, tenant: t}
            exp_annotations:
              summary: The reviewer of tenant t is failing at a.
              runbook: docs/monitoring.md#haltlinereviewerfailing

  - name: lasting drift fires, but not near the noise or on few samples
    interval: 1m
    input_series:
      - {series: 'haltline_drift_distance{instance="a",signal="s0"}', values: 0.4+0x40}
      - {series: 'haltline_drift_noise{instance="a",signal="s0"}', values: 0.13+0x40}
      - {series: 'haltline_drift_samples{instance="a",signal="s0"}', values: 1000+0x40}
      - {series: 'haltline_drift_distance{instance="b",signal="answer_score"}', values: 0.4+0x40}
      - {series: 'haltline_drift_noise{instance="b",signal="answer_score"}', values: 0.13+0x40}
      - {series: 'haltline_drift_samples{instance="b",signal="answer_score"}', values: 1000+0x40}
      - {series: 'haltline_drift_distance{instance="near",signal="s0"}', values: 0.2+0x40}
      - {series: 'haltline_drift_noise{instance="near",signal="s0"}', values: 0.13+0x40}
      - {series: 'haltline_drift_samples{instance="near",signal="s0"}', values: 1000+0x40}
      - {series: 'haltline_drift_distance{instance="few",signal="s0"}', values: 0.9+0x40}
      - {series: 'haltline_drift_noise{instance="few",signal="s0"}', values: 0.4+0x40}
      - {series: 'haltline_drift_samples{instance="few",signal="s0"}', values: 25+0x40}
    alert_rule_test:
      - {alertname: HaltlineDrift, eval_time: 20m}
      - alertname: HaltlineDrift
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, signal: s0}
            exp_annotations:
              summary: Live s0 at a is unlike the calibration set's.
              runbook: docs/monitoring.md#haltlinedrift
          - exp_labels: {severity: warning, instance: b, signal: answer_score}
            exp_annotations:
              summary: Live answer_score at b is unlike the calibration set's.
              runbook: docs/monitoring.md#haltlinedrift

  - name: unjudged traffic fires, but not scoring, idling, the self-test or another job
    interval: 1m
    input_series:
      - {series: 'vllm:request_success_total{job="haltline",instance="bare"}', values: 0+5x30}
      - {series: 'vllm:request_success_total{job="haltline",instance="stuck"}', values: 0+5x30}
      - {series: 'haltline_decisions_total{job="haltline",instance="stuck"}', values: 7+0x30}
      - {series: 'vllm:request_success_total{job="haltline",instance="fine"}', values: 0+5x30}
      - {series: 'haltline_decisions_total{job="haltline",instance="fine"}', values: 0+5x30}
      - {series: 'vllm:request_success_total{job="haltline",instance="scorer"}', values: 0+5x30}
      - {series: 'haltline_score_items_total{job="haltline",instance="scorer"}', values: 0+5x30}
      - {series: 'vllm:request_success_total{job="haltline",instance="idle"}', values: 0+0x10 6+0x20}
      - {series: 'vllm:request_success_total{job="embeddings",instance="other"}', values: 0+5x30}
    alert_rule_test:
      - alertname: HaltlineNoDecisions
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical, job: haltline, instance: bare}
            exp_annotations:
              summary: The server at bare answers requests that nothing judges.
              runbook: docs/monitoring.md#haltlinenodecisions
          - exp_labels: {severity: critical, job: haltline, instance: stuck}
            exp_annotations:
              summary: The server at stuck answers requests that nothing judges.
              runbook: docs/monitoring.md#haltlinenodecisions

  - name: a refused reload and a dropped record fire, but not an accepted reload
    interval: 1m
    input_series:
      - {series: 'haltline_reloads_total{instance="a",result="refused"}', values: 0 0 1+0x5}
      - {series: 'haltline_reloads_total{instance="b",result="ok"}', values: 0 0 1+0x5}
      - {series: 'haltline_log_dropped_total{instance="a"}', values: 0 0 3+0x5}
      - {series: 'haltline_log_dropped_total{instance="b"}', values: 3+0x7}
    alert_rule_test:
      - alertname: HaltlineReloadRefused
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The server at a refused its control file.
              runbook: docs/monitoring.md#haltlinereloadrefused
      - alertname: HaltlineLogDropping
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The decision log at a is losing records.
              runbook: docs/monitoring.md#haltlinelogdropping
