# This workflow has never been run on GitHub. It has only been checked with actionlint.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v5
      # The upgrade tests build the last release from the history.
      with: {fetch-depth: 0}
    - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup default 1.95
    - run: .ci/run

  dependencies:
    runs-on: ubuntu-24.04
    steps:
    - uses: actions/checkout@v5
    - run: cargo install --locked cargo-deny
    - run: cargo deny check licenses bans sources
