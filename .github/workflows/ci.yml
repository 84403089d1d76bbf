name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    # Debian's Chromium is an ordinary package, where Ubuntu's is a snap.
    container:
      image: python:3.11-bookworm
      options: --init # or nothing would reap the orphans of the processes that tests kill
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: .ci/run
