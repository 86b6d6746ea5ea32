FROM rust:1.95 AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock build.rs ./
COPY proto proto
COPY src src
# With an explicit target the flag spares build scripts and procedural macros, which cannot be static.
RUN target=$(rustc --print host-tuple) \
    && RUSTFLAGS="-C target-feature=+crt-static" cargo build --release --locked --target "$target" \
    && cp "target/$target/release/flexor" /flexor

# scripts/image builds this stage too, with a folder in place of the one above.
FROM scratch
COPY --from=build /flexor /flexor
ENTRYPOINT ["/flexor"]
