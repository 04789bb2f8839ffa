"""A user's home with two git projects in it: its first contents, a saved copy, and what it holds now."""

import os
import shutil
import subprocess
from pathlib import Path

PROJECT, OTHER_PROJECT = "code/alpha", "code/beta"
FILES = {
    ".gitconfig": "[user]\nname = Ada Test\nemail = ada@example.test\n",
    f"{PROJECT}/README.md": "# Alpha\n\nTide tables for **Dover**.\n",
    f"{PROJECT}/src/index.js": "const unused = 1;\nexport function highWater() {\n  return 12;\n}\n",
    f"{PROJECT}/src/tides.py": "def low_water():\n    return 18\n",
    f"{PROJECT}/sales.csv": "port,v\nDover,40\nCalais,2\n",
    f"{OTHER_PROJECT}/README.md": "# Beta\n",
}
PACKAGES = ".npm"
"""Where npx installs. It is too large to copy or to read, but for the files that are named as `data`."""


class Home:
    def __init__(self, path, data):
        self.path, self._data = path, data
        self._saved = path.with_name("saved")

    def fill(self, files, env):
        """A name that ends in a slash is a folder."""
        for name, text in (FILES | files).items():
            path = self.path / name
            (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
            if not name.endswith("/"):
                path.write_text(text, "utf-8")
        for project in (PROJECT, OTHER_PROJECT):
            for args in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", f"Begin {project}"]):
                subprocess.run(["git", *args], cwd=self.path / project, env=env, check=True)

    def save(self):
        self._copy(self.path, self._saved)

    def restore(self):
        for path in self._roots(self.path):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        self._copy(self._saved, self.path)

    def files(self):
        """Each file and link, by its path from the home."""
        found = [root for root in self._roots(self.path) if not root.is_dir()]
        for root in self._roots(self.path):
            found += [Path(folder, name) for folder, _, names in os.walk(root) for name in names]
        return {str(path.relative_to(self.path)): path for path in found}

    def _roots(self, top):
        data = [path for pattern in self._data for path in top.glob(pattern)]
        return [path for path in top.iterdir() if path.name != PACKAGES] + data

    def _copy(self, source, target):
        for path in self._roots(source):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copytree(path, copy, symlinks=True) if path.is_dir() else shutil.copy2(path, copy)
