# A job that a guard stops is scraped once more and then goes, so those rules look back over the last hour.
groups:
  - name: ltc-scale
    rules:
      - alert: Stalled
        expr: ltc_quiet_seconds > ltc_timeout_seconds / 2
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} makes no progress, and will end itself at its time-out."

      - alert: JobLost
        expr: up{job="ltc-scale"} == 0 and max_over_time(up{job="ltc-scale"}[1h]) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} failed, was killed or cannot be reached. Read its log."

      - alert: StarvedOfData
        # On a CPU, decoding takes turns with the step, so a large share is usual there.
        expr: >
          (ltc_data_wait_seconds / ltc_step_duration_seconds > 0.2 and on (run) ltc_rank_gpu_memory_bytes)
          or ltc_data_wait_seconds / ltc_step_duration_seconds > 0.7
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} waits for data. Stage the shards, or give each rank more cores."

      - alert: Straggler
        expr: >
          (ltc_rank_own_seconds - ignoring (rank) group_left min without (rank) (ltc_rank_own_seconds))
          / ignoring (rank) group_left ltc_step_duration_seconds > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.run }} holds up the others."

      - alert: NonFinite
        expr: >
          increase(ltc_skipped_steps_total[10m]) > 0
          or max without (state) (max_over_time(ltc_run_state{state="non_finite"}[1h])) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has skipped steps whose loss or gradient was not finite."

      - alert: Collapsed
        expr: >
          ltc_collapsed_steps >= 50
          or max without (state) (max_over_time(ltc_run_state{state="collapsed"}[1h])) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} puts the target in very few classes."

      - alert: GraphDead
        expr: ltc_neighbour_weight < 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The graph of {{ $labels.run }} has no say in its predictions. Set method.sigma=auto."

      - alert: RanksDisagree
        expr: max without (state) (max_over_time(ltc_run_state{state="ranks_disagree"}[1h])) == 1
        labels: {severity: critical}
        annotations:
          summary: "The ranks of {{ $labels.run }} held different graphs, and it stopped. Its log names the rank."
