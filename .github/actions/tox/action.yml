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
        # tox finds each by its name. The last is `python`.
        python-version: |
          3.10
          3.14
          3.11
    # A cache is written once, by the first job to end, so only jobs with the same torch share one.
    - uses: actions/cache@v5
      if: inputs.environment != 'lint'
      with:
        path: ~/.cache/pip
        key: >-
          pip-${{ runner.arch }}-cuda-${{ inputs.cuda }}-${{
          (endsWith(inputs.environment, '-torch') || endsWith(inputs.environment, '-python'))
          && inputs.environment || 'pinned' }}-${{ hashFiles('pyproject.toml', 'configs/*.txt') }}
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
