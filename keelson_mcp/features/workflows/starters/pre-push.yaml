name: pre-push
description: |
  Check the commits of this branch for conflict markers, private keys, large files and leftover fixups.
  Use when: a branch is about to be pushed. It needs no model and changes nothing.
requiresProject: true
mutates_checkout: false

inputs:
  base:
    description: Commits that it already has are not checked. By default, those of any remote.
    required: false
  max_kb: { type: integer, minimum: 1, default: 1024, description: The largest file allowed. }

nodes:
  - id: commits
    bash: |
      set -euo pipefail
      if [ -n "${KEELSON_INPUTS_base:-}" ]; then
        known=$(git rev-parse --verify --end-of-options "$KEELSON_INPUTS_base^{commit}")
      fi
      printf 'HEAD\n--not\n%s\n' "${known:---remotes}" > "$ARTIFACTS_DIR/range"
      git rev-list --count $(cat "$ARTIFACTS_DIR/range")

  - id: markers
    depends_on: [commits]
    bash: |
      set -euo pipefail
      git log --format='%h adds or removes a conflict marker: %s' -G'^(<{7}|>{7}) ' $(cat "$ARTIFACTS_DIR/range")

  # A key that a later commit removes is still pushed, so every commit is looked at.
  - id: keys
    depends_on: [commits]
    bash: |
      set -euo pipefail
      git log --format='%h adds or removes a private key: %s' -G'-----BEGIN [A-Z ]*PRIVATE KEY' \
        $(cat "$ARTIFACTS_DIR/range")

  - id: sizes
    depends_on: [commits]
    bash: |
      set -euo pipefail
      git rev-list --objects $(cat "$ARTIFACTS_DIR/range") |
        git cat-file --batch-check='%(objecttype) %(objectsize) %(rest)' |
        awk -v most="$KEELSON_INPUTS_max_kb" '$1 == "blob" && $2 > most * 1024 {
          size = $2; sub(/^blob [0-9]+ /, ""); printf "%s has %d KB\n", $0, size / 1024 }'

  - id: fixups
    depends_on: [commits]
    bash: |
      set -euo pipefail
      git log --format='%h is not squashed: %s' -E --grep='^(fixup|squash|amend)! ' \
        $(cat "$ARTIFACTS_DIR/range")

  - id: verdict
    depends_on: [commits, markers, keys, sizes, fixups]
    bash: |
      set -euo pipefail
      if cat "$KEELSON_NODE_markers_OUTPUT_FILE" "$KEELSON_NODE_keys_OUTPUT_FILE" \
        "$KEELSON_NODE_sizes_OUTPUT_FILE" "$KEELSON_NODE_fixups_OUTPUT_FILE" | grep .; then
        echo "These commits are not ready to push." >&2
        exit 1
      fi
      echo "Nothing found. Commits checked:" $KEELSON_NODE_commits_OUTPUT

returns: $verdict.output
