name: pull request

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event.pull_request.number || github.sha }}
  cancel-in-progress: true

jobs:
  pull-request:
    uses: ./.github/workflows/matrix.yml
    with:
      label: pull-request

  versions:
    uses: ./.github/workflows/matrix.yml
    with:
      label: versions
