# One job for each environment of a label in tox.ini.
name: matrix

on:
  workflow_call:
    inputs:
      label:
        type: string
        required: true
      runner:
        description: The runner's labels, as JSON.
        type: string
        default: '["ubuntu-latest"]'
      cuda:
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  list:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    outputs:
      environments: ${{ steps.list.outputs.environments }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install tox
      - id: list
        shell: bash
        env:
          LABEL: ${{ inputs.label }}
        run: |
          names=$(python -m tox list --no-desc -m "$LABEL" | jq -Rnce '[inputs] | select(length > 0)')
          echo "environments=$names" >> "$GITHUB_OUTPUT"

  tox:
    name: ${{ matrix.environment }}
    needs: list
    runs-on: ${{ fromJSON(inputs.runner) }}
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        environment: ${{ fromJSON(needs.list.outputs.environments) }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/tox
        with:
          environment: ${{ matrix.environment }}
          cuda: ${{ inputs.cuda }}
