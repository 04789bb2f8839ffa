name: bisect
description: |
  Find the commit that broke a command, in a scratch clone, so that the checkout stays as it is.
  Use when: something worked at an earlier commit and fails at HEAD. It needs no model.
requiresProject: true
mutates_checkout: false

inputs:
  good: { description: "A commit, tag or branch at which the command succeeds." }
  command:
    description: Shell source, run in a fresh clone. Exit status 0 is good, and 125 skips the commit.

nodes:
  - id: clone
    bash: |
      set -euo pipefail
      good=$(git rev-parse --verify --end-of-options "$KEELSON_INPUTS_good^{commit}")
      rm -rf "$ARTIFACTS_DIR/clone"
      git clone --quiet --shared --no-checkout "$(git rev-parse --git-common-dir)" "$ARTIFACTS_DIR/clone"
      echo "$good $(git rev-parse HEAD)"

  # git takes both ends on trust, and names an innocent commit if either is not what it is said to be.
  - id: ends
    depends_on: [clone]
    timeout: 3600000
    bash: |
      set -euo pipefail
      cd "$ARTIFACTS_DIR/clone"
      read -r good bad <<< "$KEELSON_NODE_clone_OUTPUT"
      git checkout --quiet --force "$good"
      bash -c "$KEELSON_INPUTS_command" >&2 || { echo "It fails at the good commit too." >&2; exit 1; }
      git checkout --quiet --force "$bad"
      ! bash -c "$KEELSON_INPUTS_command" >&2 || { echo "It succeeds at HEAD." >&2; exit 1; }

  - id: search
    depends_on: [clone, ends]
    timeout: 14400000
    bash: |
      set -euo pipefail
      cd "$ARTIFACTS_DIR/clone"
      read -r good bad <<< "$KEELSON_NODE_clone_OUTPUT"
      git reset --quiet --hard
      git bisect start "$bad" "$good" >&2
      git bisect run bash -c 'bash -c "$KEELSON_INPUTS_command"; s=$?; git reset -q --hard; exit $s' >&2
      git rev-parse refs/bisect/bad | tr -d '\n'

  - id: show
    depends_on: [search]
    bash: |
      rm -rf "$ARTIFACTS_DIR/clone"
      git show --stat "$KEELSON_NODE_search_OUTPUT"

returns:
  commit: { value: $search.output, type: string, description: The first bad commit. }
  summary: { value: $show.output, type: string }
