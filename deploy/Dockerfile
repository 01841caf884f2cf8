# From the repository's root:  docker build -f deploy/Dockerfile -t gpuspan .
#
# The binary is also copied into the app's image, whose glibc must be as new as the builder's: 2.31.
FROM rust:1.93-bullseye AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --profile dist --features jemalloc --path . --root /usr/local

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /usr/local/bin/gpuspan /usr/local/bin/
RUN install -d -m 700 -o 65532 -g 65532 /var/lib/gpuspan
USER 65532:65532
# With --gpus, "utility" brings NVML and no CUDA.
ENV GPUSPAN_LISTEN=0.0.0.0:6007 \
    GPUSPAN_ADMIN=0.0.0.0:6008 \
    GPUSPAN_DATA_DIR=/var/lib/gpuspan \
    NVIDIA_DRIVER_CAPABILITIES=utility
EXPOSE 6007 6008
ENTRYPOINT ["gpuspan"]
CMD ["proxy"]
