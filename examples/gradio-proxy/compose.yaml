# Jaeger for the example: `docker compose up -d`, then open http://localhost:16686.
# gpuspan finds it on port 4318 by itself, even if it starts later.
services:
  jaeger:
    image: jaegertracing/jaeger:2.12.0
    ports:
      - "127.0.0.1:16686:16686"
      - "127.0.0.1:4317:4317"
      - "127.0.0.1:4318:4318"
