name: Run a tox environment
description: Runs one environment of tox.ini, and uploads its JUnit XML and traces.
inputs:
  environment:
    description: The environment's name.
    required: true
  cuda:
    description: '"true" for the CUDA build of torch, which is several gigabytes larger.'
    default: "false"
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
    - run: python -m pip install tox
      shell: bash
    - run: python -m tox run -e "$ENVIRONMENT"
      shell: bash
      env:
        ENVIRONMENT: ${{ inputs.environment }}
        PIP_EXTRA_INDEX_URL: ${{ inputs.cuda != 'true' && 'https://download.pytorch.org/whl/cpu' || '' }}
    - uses: actions/upload-artifact@v7
      if: ${{ !cancelled() }}
      with:
        name: ${{ inputs.environment }}-attempt-${{ github.run_attempt }}
        path: reports/
        if-no-files-found: ignore # lint and type write none
        retention-days: 14
