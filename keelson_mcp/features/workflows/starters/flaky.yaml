name: flaky
description: |
  Run a test command many times and count its failures.
  Use when: a test is suspected of failing only sometimes, or a fix for one needs proof. It needs no model.
locking: shared

inputs:
  command: { description: "Shell source, such as `pytest -q tests/test_sync.py`." }
  times: { type: integer, minimum: 1, maximum: 1000, default: 20 }

nodes:
  - id: repeat
    timeout: 3600000
    bash: |
      failed=0
      for try in $(seq "$KEELSON_INPUTS_times"); do
        bash -c "$KEELSON_INPUTS_command" > "$ARTIFACTS_DIR/latest.log" 2>&1
        case $? in
          0) ;;
          126 | 127) cat "$ARTIFACTS_DIR/latest.log" >&2; exit 1 ;;  # It never ran, so it proves nothing.
          *) failed=$((failed + 1)); mv "$ARTIFACTS_DIR/latest.log" "$ARTIFACTS_DIR/failure.log" ;;
        esac
      done
      case $failed in
        0) verdict=passes ;;
        "$KEELSON_INPUTS_times") verdict=fails ;;
        *) verdict=flaky ;;
      esac
      echo "{\"verdict\": \"$verdict\", \"failed\": $failed}"

  - id: evidence
    depends_on: [repeat]
    when: $repeat.output.failed > '0'
    bash: tail -n 60 "$ARTIFACTS_DIR/failure.log"

returns:
  verdict: { value: $repeat.output.verdict, type: string, enum: [passes, flaky, fails] }
  failed: { value: $repeat.output.failed, type: integer }
  times: { value: $inputs.times, type: integer }
  last_failure: { value: $evidence.output, type: string, description: The last 60 lines of its output. }
