# For `promtool test rules`. The server "bad" has each fault, and the server "good" has none.
rule_files: [../../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'npu_tts_replica_up{instance="bad"}', values: 0x15}
      - {series: 'npu_tts_replica_up{instance="good"}', values: 1x15}
      - {series: 'npu_tts_streams_ended_total{instance="bad", had_gap="true"}', values: 0+2x15}
      - {series: 'npu_tts_streams_ended_total{instance="bad", had_gap="false"}', values: 0+100x15}
      - {series: 'npu_tts_streams_ended_total{instance="good", had_gap="true"}', values: 0+1x15}
      - {series: 'npu_tts_streams_ended_total{instance="good", had_gap="false"}', values: 0+200x15}
      - {series: 'npu_tts_first_packet_seconds_bucket{instance="bad", le="0.5"}', values: 0+90x15}
      - {series: 'npu_tts_first_packet_seconds_bucket{instance="bad", le="1.0"}', values: 0+100x15}
      - {series: 'npu_tts_first_packet_seconds_bucket{instance="bad", le="+Inf"}', values: 0+100x15}
      - {series: 'npu_tts_first_packet_seconds_bucket{instance="good", le="0.5"}', values: 0+99x15}
      - {series: 'npu_tts_first_packet_seconds_bucket{instance="good", le="1.0"}', values: 0+100x15}
      - {series: 'npu_tts_first_packet_seconds_bucket{instance="good", le="+Inf"}', values: 0+100x15}
      - {series: 'npu_tts_finished_total{instance="bad", reason="error"}', values: 0+2x15}
      - {series: 'npu_tts_finished_total{instance="bad", reason="stop"}', values: 0+100x15}
      - {series: 'npu_tts_finished_total{instance="good", reason="error"}', values: 7x15}
      - {series: 'npu_tts_finished_total{instance="good", reason="cancelled"}', values: 0+100x15}
      - {series: 'npu_tts_refused_total{instance="bad", reason="full"}', values: 0+1x15}
      - {series: 'npu_tts_refused_total{instance="good", reason="unavailable"}', values: 0+1x15}
      - {series: 'npu_tts_fallbacks{instance="bad"}', values: 1x15}
      - {series: 'npu_tts_fallbacks{instance="good"}', values: 0x15}
      - {series: 'npu_tts_fast_path_off{instance="bad", path="graph:frame"}', values: 1x15}
      - {series: 'npu_tts_fast_path_off{instance="good", path="rope"}', values: 1x15}
    promql_expr_test:
      - expr: count by (instance, alertname) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - {labels: '{instance="bad", alertname="NpuTtsReplicaDown"}', value: 1}
          - {labels: '{instance="bad", alertname="NpuTtsListenersHearGaps"}', value: 1}
          - {labels: '{instance="bad", alertname="NpuTtsFirstPacketIsLate"}', value: 1}
          - {labels: '{instance="bad", alertname="NpuTtsSpeechesFail"}', value: 1}
          - {labels: '{instance="bad", alertname="NpuTtsIsFull"}', value: 1}
          - {labels: '{instance="bad", alertname="NpuTtsRunsOnASlowerPath"}', value: 2}
