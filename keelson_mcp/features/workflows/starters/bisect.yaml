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

  # An editable install leads Python to the checkout, where every commit would look like HEAD.
  - id: python
    bash: |
      set -euo pipefail
      mkdir -p "$ARTIFACTS_DIR/python"
      cd "$ARTIFACTS_DIR/python"
      ln -sfn "$(git -C "$OLDPWD" rev-parse --show-toplevel)" checkout
      cat > sitecustomize.py <<'PYTHON'
      import importlib.machinery, importlib.util, os, sys

      HERE = os.path.dirname(os.path.realpath(__file__))
      CHECKOUT, CLONE = (os.path.realpath(os.path.join(HERE, p)) + "/" for p in ("checkout", "../clone"))
      PLACES = [os.path.realpath(p) + "/" for p in (sys.prefix, sys.base_prefix, os.path.dirname(HERE))]
      KEPT = tuple(place for place in PLACES if not CHECKOUT.startswith(place))

      def in_clone(path):
          real = os.path.realpath(path) + "/"
          if not real.startswith(CHECKOUT) or real.startswith(KEPT) or "/site-packages/" in real:
              return path
          return os.path.normpath(CLONE + real[len(CHECKOUT):])

      class CloneFinder:
          @classmethod
          def find_spec(cls, name, path=None, target=None):
              later = [f for f in sys.meta_path[sys.meta_path.index(cls) + 1:] if hasattr(f, "find_spec")]
              spec = next(filter(None, (f.find_spec(name, path, target) for f in later)), None)
              if not (spec and spec.has_location) or in_clone(spec.origin) == spec.origin:
                  return spec
              if not os.path.exists(in_clone(spec.origin)):
                  raise ModuleNotFoundError("No module named %r in this commit" % name, name=name)
              return importlib.util.spec_from_file_location(name, in_clone(spec.origin))

      sys.path[:] = [in_clone(path) for path in sys.path if os.path.realpath(path) != HERE]
      sys.meta_path.insert(0, CloneFinder)
      shadowed = importlib.machinery.PathFinder.find_spec("sitecustomize")
      if shadowed:
          shadowed.loader.exec_module(importlib.util.module_from_spec(shadowed))
      PYTHON

  # Bytecode is off, since Python takes it for current if a file changes within a second and keeps its size.
  # git takes both ends on trust, and names an innocent commit if either is not what it is said to be.
  - id: ends
    depends_on: [clone, python]
    timeout: 3600000
    bash: |
      set -euo pipefail
      cd "$ARTIFACTS_DIR/clone"
      export PYTHONPATH="$ARTIFACTS_DIR/python${PYTHONPATH:+:$PYTHONPATH}" PYTHONDONTWRITEBYTECODE=1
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
      export PYTHONPATH="$ARTIFACTS_DIR/python${PYTHONPATH:+:$PYTHONPATH}" PYTHONDONTWRITEBYTECODE=1
      read -r good bad <<< "$KEELSON_NODE_clone_OUTPUT"
      git reset --quiet --hard
      git bisect start "$bad" "$good" >&2
      git bisect run bash -c 'bash -c "$KEELSON_INPUTS_command"; s=$?; git reset -q --hard; exit $s' >&2
      git rev-parse refs/bisect/bad | tr -d '\n'

  - id: show
    depends_on: [search]
    bash: |
      rm -rf "$ARTIFACTS_DIR/clone" "$ARTIFACTS_DIR/python"
      git show --stat "$KEELSON_NODE_search_OUTPUT"

returns:
  commit: { value: $search.output, type: string, description: The first bad commit. }
  summary: { value: $show.output, type: string }
