# Add this file to `rule_files` in prometheus.yml. alerts.test.yaml shows when each rule fires.
groups:
  - name: gpuspan
    rules:
      # A server that claims the card at its start, as vLLM does, needs a threshold above its own share.
      - alert: GpuMemoryNearlyFull
        expr: hw_gpu_memory_utilization_ratio > 0.95
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.hw_name }} on {{ $labels.instance }} has {{ $value | humanizePercentage }} of its memory in use"

      - alert: GpuMemoryLeak
        expr: increase(gpuspan_leaks_total[30m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "A function on {{ $labels.instance }} seems to leak GPU memory. gpuspan_function_leaks_total names it"

      - alert: OutOfMemory
        expr: increase(gpuspan_incidents_total{error_type=~"gpu_out_of_memory|host_out_of_memory"}[10m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.error_type }} on {{ $labels.instance }}. `gpuspan incidents` names the culprit"

      - alert: GpuThrottled
        expr: rate(gpuspan_gpu_throttled_seconds_total[5m]) > 0.1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.hw_name }} on {{ $labels.instance }} is slowed by {{ $labels.gpuspan_reason }}"

      # Means, so that one low reading does not start the wait again.
      - alert: GpuHot
        expr: avg_over_time(hw_temperature_celsius{hw_type="gpu"}[2m]) > 75
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.hw_name }} on {{ $labels.instance }} is above 75 °C"

      - alert: GpuNearPowerLimit
        expr: avg_over_time(hw_power_watts{hw_type="gpu"}[2m]) / gpuspan_gpu_power_limit_watts > 0.8
        for: 5m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.hw_name }} on {{ $labels.instance }} draws over 80% of its power limit"
