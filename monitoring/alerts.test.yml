# promtool test rules monitoring/alerts.test.yml
# In each case the run `ill` fires the alert, and the others come near it and do not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a long start-up is no stall
    interval: 1m
    input_series:
      - {series: 'ltc_quiet_seconds{run="ill"}', values: 0+60x4}
      - {series: 'ltc_timeout_seconds{run="ill"}', values: 300x4}
      - {series: 'ltc_quiet_seconds{run="compiling"}', values: 0+60x4}
      - {series: 'ltc_timeout_seconds{run="compiling"}', values: 3600x4}
    alert_rule_test:
      - {alertname: Stalled, eval_time: 2m}
      - alertname: Stalled
        eval_time: 3m
        exp_alerts:
          - exp_labels: {run: ill, severity: critical}
            exp_annotations: {summary: "ill makes no progress, and will end itself at its time-out."}

  - name: a job that ends in good order is not lost, and a lost one is forgotten after an hour
    interval: 1m
    input_series:
      - {series: 'up{job="ltc-scale", run="ill"}', values: 1 1 0x70}
      - {series: 'up{job="ltc-scale", run="finished"}', values: 1 1 stale}
      - {series: 'up{job="ltc-scale", run="blip"}', values: 1 1 1 1 0 1x70}
    alert_rule_test:
      - alertname: JobLost
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: ltc-scale, run: ill, severity: critical}
            exp_annotations: {summary: "ill failed, was killed or cannot be reached. Read its log."}
      - {alertname: JobLost, eval_time: 65m}

  - name: only a lasting wait for data counts
    interval: 1m
    input_series:
      - {series: 'ltc_data_wait_seconds{run="ill"}', values: 0.05x6}
      - {series: 'ltc_step_duration_seconds{run="ill"}', values: 0.1x6}
      - {series: 'ltc_rank_gpu_memory_bytes{run="ill", rank="0"}', values: 1000x6}
      - {series: 'ltc_data_wait_seconds{run="cpu"}', values: 0.05x6}
      - {series: 'ltc_step_duration_seconds{run="cpu"}', values: 0.1x6}
      - {series: 'ltc_data_wait_seconds{run="cold_cache"}', values: 0.05x3 0.001x3}
      - {series: 'ltc_step_duration_seconds{run="cold_cache"}', values: 0.1x6}
    alert_rule_test:
      - alertname: StarvedOfData
        eval_time: 6m
        exp_alerts:
          - exp_labels: {run: ill, severity: warning}
            exp_annotations: {summary: "ill waits for data. Stage the shards, or give each rank more cores."}

  - name: the slow rank is named, even one of two
    interval: 1m
    input_series:
      - {series: 'ltc_rank_own_seconds{run="ill", rank="0"}', values: 0.03x6}
      - {series: 'ltc_rank_own_seconds{run="ill", rank="1"}', values: 0.06x6}
      - {series: 'ltc_step_duration_seconds{run="ill"}', values: 0.18x6}
      - {series: 'ltc_rank_own_seconds{run="even", rank="0"}', values: 0.30x6}
      - {series: 'ltc_rank_own_seconds{run="even", rank="1"}', values: 0.33x6}
      - {series: 'ltc_step_duration_seconds{run="even"}', values: 1x6}
    alert_rule_test:
      - alertname: Straggler
        eval_time: 6m
        exp_alerts:
          - exp_labels: {run: ill, rank: "1", severity: warning}
            exp_annotations: {summary: "Rank 1 of ill holds up the others."}

  - name: new skipped steps count, and so does a run that they stopped
    interval: 1m
    input_series:
      - {series: 'ltc_skipped_steps_total{run="ill"}', values: 0 0 1 1 1 1}
      - {series: 'ltc_skipped_steps_total{run="long_ago"}', values: 3x5}
      - {series: 'ltc_run_state{run="gone", state="non_finite"}', values: 0 1 stale}
    alert_rule_test:
      - alertname: NonFinite
        eval_time: 5m
        exp_alerts:
          - exp_labels: {run: ill, severity: warning}
            exp_annotations: {summary: "ill has skipped steps whose loss or gradient was not finite."}
          - exp_labels: {run: gone, severity: warning}
            exp_annotations: {summary: "gone has skipped steps whose loss or gradient was not finite."}

  - name: a lasting collapse counts, and so does a run that it stopped
    interval: 1m
    input_series:
      - {series: 'ltc_collapsed_steps{run="ill"}', values: 0+20x5}
      - {series: 'ltc_collapsed_steps{run="passing"}', values: 0 0 0 0 0 10}
      - {series: 'ltc_run_state{run="gone", state="collapsed"}', values: 0 1 stale}
    alert_rule_test:
      - alertname: Collapsed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {run: ill, severity: critical}
            exp_annotations: {summary: "ill puts the target in very few classes."}
          - exp_labels: {run: gone, severity: critical}
            exp_annotations: {summary: "gone puts the target in very few classes."}

  - name: a graph that is empty only at the start is alive
    interval: 1m
    input_series:
      - {series: 'ltc_neighbour_weight{run="ill"}', values: 0x6}
      - {series: 'ltc_neighbour_weight{run="alive"}', values: 0 0.3x5}
    alert_rule_test:
      - alertname: GraphDead
        eval_time: 6m
        exp_alerts:
          - exp_labels: {run: ill, severity: warning}
            exp_annotations: {summary: "The graph of ill has no say in its predictions. Set method.sigma=auto."}

  - name: a disagreement shows after the job has gone
    interval: 1m
    input_series:
      - {series: 'ltc_run_state{run="ill", state="ranks_disagree"}', values: 0 1 stale}
      - {series: 'ltc_run_state{run="well", state="ranks_disagree"}', values: 0 0 stale}
      - {series: 'ltc_run_state{run="well", state="finished"}', values: 0 1 stale}
    alert_rule_test:
      - alertname: RanksDisagree
        eval_time: 30m
        exp_alerts:
          - exp_labels: {run: ill, severity: critical}
            exp_annotations: {summary: "The ranks of ill held different graphs, and it stopped. Its log names the rank."}
