name: envbuild
description: Build and test a CUDA matrix, or gate a new release, and write the outcome to the job summary.
inputs:
  arguments:
    description: A command of envbuild's that tests images, such as `matrix --build` or `gate --new`.
    required: true
  device:
    description: With `gpu`, a runner that has lost its GPU fails. `cpu` only verifies.
    default: gpu
outputs:
  results:
    description: The results file, for `envbuild publish` and `envbuild report`.
    value: ${{ runner.temp }}/envbuild-results.json
runs:
  using: composite
  steps:
    - name: Install envbuild
      shell: bash
      run: |
        python3 -m venv "$RUNNER_TEMP/envbuild"
        "$RUNNER_TEMP/envbuild/bin/pip" install --quiet "$GITHUB_ACTION_PATH"
        echo "$RUNNER_TEMP/envbuild/bin" >>"$GITHUB_PATH"
    - id: run
      name: Run envbuild
      shell: bash
      env:
        ARGUMENTS: ${{ inputs.arguments }}
        DEVICE: ${{ inputs.device }}
        VENV: ${{ runner.temp }}/envbuild
      run: |
        results=$RUNNER_TEMP/envbuild-results.json code=0
        # xargs honours quotes and runs nothing that the arguments hold.
        mapfile -d '' words < <(xargs printf '%s\0' <<<"$ARGUMENTS")
        "$VENV/bin/envbuild" "${words[@]}" --device "$DEVICE" --json >"$results" || code=$?
        if ! grep -q '^{"format": 1, "error"' "$results"; then
          "$VENV/bin/envbuild" report "$results" --partial --format markdown | tee -a "$GITHUB_STEP_SUMMARY"
        fi
        exit "$code"
