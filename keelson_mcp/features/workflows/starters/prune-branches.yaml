name: prune-branches
description: |
  Delete the local branches that are merged into the current one, after an approval.
  Use when: finished branches have piled up. It needs no model.
requiresProject: true

inputs:
  keep: { default: "main|master|trunk|develop", description: A regular expression for whole names to keep. }

nodes:
  # A branch that is checked out anywhere has a worktree path, and stays.
  - id: merged
    bash: |
      set -euo pipefail
      git for-each-ref --merged HEAD refs/heads \
        --format='%(if)%(worktreepath)%(then)%(else)%(refname:lstrip=2)%(end)' |
        { grep -Evx -e '' -e "$KEELSON_INPUTS_keep" || [ $? = 1 ]; }

  - id: confirm
    depends_on: [merged]
    when: $merged.output != ''
    approval:
      message: |
        Delete these merged branches?

        $merged.output

  # `-d` looks again, so a branch that has gained commits meanwhile is refused.
  - id: delete
    depends_on: [confirm]
    bash: tr '\n' '\0' < "$KEELSON_NODE_merged_OUTPUT_FILE" | xargs -0 git branch -d --

  - id: nothing
    depends_on: [merged]
    when: $merged.output == ''
    bash: echo "No branch is merged and unused."

returns: $delete.output$nothing.output
