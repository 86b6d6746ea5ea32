# Builds the image for both architectures and packages the chart. It publishes nothing.
# This workflow has never been run on GitHub. It has only been checked with actionlint.
name: Package

on:
  push:
    tags: ['v*']
  workflow_dispatch:

permissions:
  contents: read

jobs:
  package:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v5
    - name: Build the image
      run: |
        mkdir dist
        docker buildx create --use
        docker buildx build --platform linux/amd64,linux/arm64 --output type=oci,dest=dist/flexor-image.tar .
    - name: Package the chart
      run: |
        scripts/tools helm
        target/tools/bin/helm package charts/flexor --destination dist
    - uses: actions/upload-artifact@v4
      with:
        name: flexor
        path: dist
