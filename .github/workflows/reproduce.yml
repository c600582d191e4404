name: reproduce

on:
  workflow_dispatch:
    inputs:
      test:
        description: A path or a node id, without quotes
        type: string
        required: true
      ranks:
        description: The rank count
        type: string
        default: "2"
        required: true
      backend:
        description: The backend
        type: choice
        options: [gloo, threads]
      seed:
        description: The seed
        type: string
        default: "0"

permissions:
  contents: read

jobs:
  reproduce:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/tox
        with:
          environment: reproduce
        # The inputs travel as variables, so that no shell reads them.
        env:
          REPRODUCE_TEST: ${{ inputs.test }}
          REPRODUCE_RANKS: ${{ inputs.ranks }}
          REPRODUCE_BACKEND: ${{ inputs.backend }}
          REPRODUCE_SEED: ${{ inputs.seed }}
