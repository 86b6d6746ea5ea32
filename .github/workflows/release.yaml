# Publishes a release from a tag such as v0.3.0: the images and the chart to ghcr.io, and the files to the release's page.
# This workflow has never been run on GitHub. It has only been checked with actionlint.
name: Release

on:
  push:
    tags: ['v*']

permissions:
  contents: read

jobs:
  plugin:
    strategy:
      matrix:
        include:
        - {runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu}
        - {runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu}
        - {runner: macos-15, target: x86_64-apple-darwin}
        - {runner: macos-15, target: aarch64-apple-darwin}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    env:
      TARGET: ${{ matrix.target }}
    steps:
    - uses: actions/checkout@v5
    - run: rustup toolchain install 1.95 --target "$TARGET" && rustup default 1.95
    - run: scripts/release plugin "$TARGET"
    - uses: actions/upload-artifact@v4
      with:
        name: ${{ matrix.target }}
        path: target/dist

  publish:
    needs: plugin
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: write
      packages: write
    steps:
    - uses: actions/checkout@v5
      with: {persist-credentials: false}
    - uses: actions/download-artifact@v4
      with: {path: target/dist, merge-multiple: true}
    - name: Write the manifests and the chart
      run: |
        export FLEXOR_REGISTRY=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}
        echo "FLEXOR_REGISTRY=$FLEXOR_REGISTRY" >>"$GITHUB_ENV"
        FLEXOR_DOWNLOAD_URL=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME scripts/release files
    # The build of driver-tools runs apt for each architecture.
    - uses: docker/setup-qemu-action@v3
    - uses: docker/setup-buildx-action@v3
    - name: Publish
      env:
        GH_TOKEN: ${{ github.token }}
      run: |
        version=${GITHUB_REF_NAME#v}
        docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        push() { docker buildx build --push --platform linux/amd64,linux/arm64 --tag "$FLEXOR_REGISTRY/$1:$version" "$2"; }
        push flexor .
        push driver-tools manifests/components/driver-tools
        target/tools/bin/helm push "target/dist/flexor-$version.tgz" "oci://$FLEXOR_REGISTRY/charts"
        awk -v version="$version" '/^## / { is_own = $2 == version; next } is_own' CHANGELOG.md >notes.md
        gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file notes.md target/dist/*
