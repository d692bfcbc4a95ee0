# Alerting rules for Prometheus. The thresholds suit a phone agent: change them to your own.
groups:
  - name: npu-tts
    rules:
      - alert: NpuTtsReplicaDown
        expr: npu_tts_replica_up == 0
        for: 1m
        annotations:
          summary: A replica hangs or has died. Restart this server.
      - alert: NpuTtsListenersHearGaps
        expr: >
          sum by (instance) (rate(npu_tts_streams_ended_total{had_gap="true"}[5m]))
          / sum by (instance) (rate(npu_tts_streams_ended_total[5m])) > 0.01
        for: 5m
        annotations:
          summary: More than 1% of the streams ran out of audio.
      - alert: NpuTtsFirstPacketIsLate
        expr: histogram_quantile(0.95, sum by (instance, le) (rate(npu_tts_first_packet_seconds_bucket[5m]))) > 0.5
        for: 5m
        annotations:
          summary: More than 5% of the streams waited over 500 ms for their first audio.
      - alert: NpuTtsSpeechesFail
        expr: >
          sum by (instance) (rate(npu_tts_finished_total{reason="error"}[5m]))
          / sum by (instance) (rate(npu_tts_finished_total[5m])) > 0.01
        for: 5m
        annotations:
          summary: More than 1% of the speeches ended with an error.
      - alert: NpuTtsIsFull
        expr: rate(npu_tts_refused_total{reason="full"}[5m]) > 0
        annotations:
          summary: The queue was full, so callers got 429. Add a card.
      - alert: NpuTtsRunsOnASlowerPath
        expr: npu_tts_fallbacks > 0 or npu_tts_fast_path_off{path=~"pipeline|graph:.*"} == 1
        annotations:
          summary: A fast path has failed, or graphs are off. npu_tts_fast_path_off gives the reasons.
