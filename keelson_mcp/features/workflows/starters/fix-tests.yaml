name: fix-tests
description: |
  Have a model edit the checkout until a failing test command passes, and its changes pass the code checks,
  in at most five rounds.
  Use when: tests fail and the fix is left to a model. It needs a model, and commits nothing.
requiresProject: true

inputs:
  command: { description: "Shell source, such as `pytest -q`." }
  checks: { type: array, required: false, description: "Ids for mcp__code__check. By default, all that apply." }

# The command and the checks have the last word, not the model: these nodes run again until `verify` succeeds.
converge: { gate: verify, max_rounds: 5 }

nodes:
  - id: failures
    timeout: 1800000
    bash: |
      bash -c "$KEELSON_INPUTS_command" > "$ARTIFACTS_DIR/tests.log" 2>&1 && exit
      echo "Exit status $?. The last 200 lines of its output:"
      tail -n 200 "$ARTIFACTS_DIR/tests.log"

  # A round starts with no outputs, so this is how the model learns what the last round broke.
  - id: findings
    tool: mcp__code__check
    with: { since: HEAD, checks: $inputs.checks }

  - id: fix
    depends_on: [failures, findings]
    trigger_rule: all_done
    when: $failures.output != '' || $findings.output.status == 'fail'
    allowed_tools: [Read, Glob, Grep, Edit, Write, Bash, mcp__code__check]
    prompt: |
      `$inputs.command` must pass, and the uncommitted changes must add no hard finding of the code checks.
      Find the cause and fix it. Do not weaken, skip or delete a test or a check.

      The command (nothing, if it passes):
      $failures.output

      The checks:
      $findings.output

  - id: tests
    depends_on: [failures, fix]
    trigger_rule: none_failed_min_one_success
    timeout: 1800000
    bash: bash -c "$KEELSON_INPUTS_command"

  - id: verify
    depends_on: [tests]
    tool: mcp__code__check
    with: { since: HEAD, checks: $inputs.checks }

  - id: changes
    depends_on: [verify]
    bash: echo "The command passes."; git status --short

returns: $changes.output
