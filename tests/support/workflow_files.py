"""Builds and saves workflow files."""

import yaml


def text(name, *nodes, chain=True, **top):
    """Each node depends on the one before, unless `chain` is false."""
    after = [{"depends_on": [node["id"]]} if chain else {} for node in nodes]
    linked = [before | node for before, node in zip([{}, *after], nodes, strict=False)]
    return yaml.safe_dump({"name": name, "description": f"About {name}.", "nodes": linked, **top})


def save(home, name, *nodes, **top):
    (folder := home / "workflows").mkdir(parents=True, exist_ok=True)
    (path := folder / f"{name}.yaml").write_text(text(name, *nodes, **{"mutates_checkout": False} | top))
    return path


def bash(id, source):
    return {"id": id, "bash": source}


def approval(id="ask", message="Go on?"):
    return {"id": id, "approval": {"message": message}}


def held(id="held"):
    """A node that logs a line, then runs until the file `go` appears in the project."""
    return bash(id, "echo waiting here >&2; until [ -e go ]; do sleep 0.02; done")
