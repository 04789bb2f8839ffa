name: review
description: |
  Have a model review a change twice over, for faults and for missing tests, and merge the findings.
  Use when: work is ready for a second opinion. It needs a model and changes nothing.
requiresProject: true
mutates_checkout: false

inputs:
  base: { default: HEAD, description: "What to compare the working tree with, such as `main`." }

nodes:
  - id: diff
    bash: |
      set -euo pipefail
      base=$(git rev-parse --verify --end-of-options "$KEELSON_INPUTS_base^{commit}")
      git diff --no-ext-diff --no-color "$(git merge-base "$base" HEAD)"
      git ls-files --others --exclude-standard | sed 's/^/New file, not yet added to git: /'

  - id: unchanged
    depends_on: [diff]
    when: $diff.output == ''
    bash: echo "Nothing differs from $KEELSON_INPUTS_base."

  - id: faults
    depends_on: [diff]
    when: $diff.output != ''
    allowed_tools: [Read, Glob, Grep]
    prompt: |
      Review this change for faults: wrong results, lost data, races, unchecked input. Read the code around
      it as you need. Give each finding's file, line, and an input that shows it. Leave style alone.

      $diff.output

  - id: tests
    depends_on: [diff]
    when: $diff.output != ''
    allowed_tools: [Read, Glob, Grep]
    prompt: |
      Which behaviour in this change could break without any test failing? Look at the existing tests first.
      For each gap, describe the test that would close it.

      $diff.output

  - id: report
    depends_on: [faults, tests]
    allowed_tools: []
    prompt: |
      Merge these two reviews into one list, most serious first. Drop duplicates and mere opinions.

      ## Faults
      $faults.output

      ## Tests
      $tests.output

returns: $report.output$unchanged.output
