# For amd64 and arm64: docker buildx build --platform linux/amd64,linux/arm64 .
# The compiler runs on the builder's own architecture, so neither is emulated.
FROM --platform=$BUILDPLATFORM rust:1.95 AS build
ARG TARGETARCH
WORKDIR /src
COPY Cargo.toml Cargo.lock build.rs ./
COPY crates crates
COPY proto proto
COPY src src
# With an explicit target, RUSTFLAGS spares build scripts and procedural macros, which cannot be static.
RUN case $TARGETARCH in \
      amd64) machine=x86_64 packages="gcc-x86-64-linux-gnu libc6-dev-amd64-cross" ;; \
      arm64) machine=aarch64 packages="gcc-aarch64-linux-gnu libc6-dev-arm64-cross" ;; \
      *) echo "Flexor builds for amd64 and arm64, not for '$TARGETARCH'" >&2; exit 1 ;; \
    esac \
    && target=$machine-unknown-linux-gnu \
    && if [ "$machine" != "$(uname -m)" ]; then \
      apt-get update && apt-get install -y --no-install-recommends $packages && rustup target add "$target"; \
    fi \
    && RUSTFLAGS="-C target-feature=+crt-static -C linker=$machine-linux-gnu-gcc" \
      cargo build --release --locked --bin flexor --target "$target" \
    && cp "target/$target/release/flexor" /flexor

# scripts/image builds this stage too, with a folder in place of the one above.
FROM scratch
COPY --from=build /flexor /flexor
COPY LICENSE /
# For kubectl exec POD -- flexor volumes.
ENV PATH=/
ENTRYPOINT ["/flexor"]
