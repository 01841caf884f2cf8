# An OpenTelemetry Collector between gpuspan and Jaeger or Tempo. Both take OTLP over gRPC:
#
#   TRACES_BACKEND=jaeger:4317 otelcol --config otel-collector.yaml
#
# In a container, also set COLLECTOR_HOST=0.0.0.0 so that gpuspan can reach it.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:${env:COLLECTOR_GRPC_PORT:-4317}
      http:
        endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:${env:COLLECTOR_HTTP_PORT:-4318}

processors:
  batch:
    timeout: 1s
    # Keeps a message under the 4 MiB that gRPC receivers take by default.
    send_batch_size: 512
    send_batch_max_size: 1024

exporters:
  # Newer collectors call this exporter otlp_grpc, and accept both names.
  otlp:
    endpoint: ${env:TRACES_BACKEND:-jaeger:4317}
    tls:
      insecure: ${env:TRACES_BACKEND_INSECURE:-true}

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [batch]
      exporters: [otlp]
