name: gpu

# Not on pull requests, which would run anyone's code on the self-hosted machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  gpu:
    if: vars.GPU_RUNNER == 'true'
    uses: ./.github/workflows/matrix.yml
    with:
      label: gpu
      runner: '["self-hosted", "linux", "gpu"]'
      cuda: true
