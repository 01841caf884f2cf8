# promtool test rules deploy/prometheus/alerts.test.yaml
# In each test, only the instance "bad" may fire.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'hw_gpu_memory_utilization_ratio{instance="bad", hw_name="gpu0"}', values: 0.97x10}
      - {series: 'hw_gpu_memory_utilization_ratio{instance="below", hw_name="gpu0"}', values: 0.94x10}
      - {series: 'hw_gpu_memory_utilization_ratio{instance="spike", hw_name="gpu0"}', values: 0.5x7 0.99x2}
    alert_rule_test:
      - {alertname: GpuMemoryNearlyFull, eval_time: 4m}
      - alertname: GpuMemoryNearlyFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, hw_name: gpu0}
            exp_annotations: {summary: gpu0 on bad has 97% of its memory in use}

  - interval: 1m
    input_series:
      - {series: 'gpuspan_leaks_total{instance="bad"}', values: 0x4 1x45}
      - {series: 'gpuspan_leaks_total{instance="sound"}', values: 0x50}
    alert_rule_test:
      - {alertname: GpuMemoryLeak, eval_time: 4m}
      - alertname: GpuMemoryLeak
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: A function on bad seems to leak GPU memory. gpuspan_function_leaks_total names it
      - {alertname: GpuMemoryLeak, eval_time: 40m}

  - interval: 1m
    input_series:
      - {series: 'gpuspan_incidents_total{instance="bad", error_type="gpu_out_of_memory"}', values: 0x4 1x15}
      - {series: 'gpuspan_incidents_total{instance="crash", error_type="app_crashed"}', values: 0x4 1x15}
      - {series: 'gpuspan_incidents_total{instance="restarted", error_type="gpu_out_of_memory"}', values: 3x2 0x17}
    alert_rule_test:
      - {alertname: OutOfMemory, eval_time: 4m}
      - alertname: OutOfMemory
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, error_type: gpu_out_of_memory}
            exp_annotations: {summary: gpu_out_of_memory on bad. `gpuspan incidents` names the culprit}
      - {alertname: OutOfMemory, eval_time: 20m}

  - interval: 1m
    input_series:
      - series: gpuspan_gpu_throttled_seconds_total{instance="bad", hw_name="gpu0", gpuspan_reason="hw_thermal"}
        values: 0+30x15
      - series: gpuspan_gpu_throttled_seconds_total{instance="seldom", hw_name="gpu0", gpuspan_reason="sw_power_cap"}
        values: 0+3x15
    alert_rule_test:
      - {alertname: GpuThrottled, eval_time: 4m}
      - alertname: GpuThrottled
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, hw_name: gpu0, gpuspan_reason: hw_thermal}
            exp_annotations: {summary: gpu0 on bad is slowed by hw_thermal}

  - interval: 1m
    input_series:
      - {series: 'hw_temperature_celsius{instance="bad", hw_name="gpu0", hw_type="gpu"}', values: 78x6 74 78x2}
      - {series: 'hw_temperature_celsius{instance="below", hw_name="gpu0", hw_type="gpu"}', values: 75x10}
      - {series: 'hw_temperature_celsius{instance="other", hw_name="cpu0", hw_type="cpu"}', values: 90x10}
    alert_rule_test:
      - {alertname: GpuHot, eval_time: 4m}
      - alertname: GpuHot
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, hw_name: gpu0, hw_type: gpu}
            exp_annotations: {summary: gpu0 on bad is above 75 °C}

  - interval: 1m
    input_series:
      - {series: 'hw_power_watts{instance="bad", hw_name="gpu0", hw_type="gpu"}', values: 250x10}
      - {series: 'gpuspan_gpu_power_limit_watts{instance="bad", hw_name="gpu0", hw_type="gpu"}', values: 300x10}
      - {series: 'hw_power_watts{instance="below", hw_name="gpu0", hw_type="gpu"}', values: 550x10}
      - {series: 'gpuspan_gpu_power_limit_watts{instance="below", hw_name="gpu0", hw_type="gpu"}', values: 700x10}
      - {series: 'hw_power_watts{instance="unknown limit", hw_name="gpu0", hw_type="gpu"}', values: 700x10}
    alert_rule_test:
      - {alertname: GpuNearPowerLimit, eval_time: 4m}
      - alertname: GpuNearPowerLimit
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: info, instance: bad, hw_name: gpu0, hw_type: gpu}
            exp_annotations: {summary: gpu0 on bad draws over 80% of its power limit}
