"""Installs of the product that are not editable. They borrow this venv's libraries."""

import sysconfig
import venv


def empty_install(folder):
    """Returns the program of a new venv, and the path that the package is to be copied to."""
    venv.create(folder, symlinks=True)
    [site] = folder.glob("lib/python3*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    program = folder / "bin/keelson-mcp"
    program.write_text(f"#!{folder}/bin/python\nfrom keelson_mcp.__main__ import main\nmain()\n")
    program.chmod(0o700)
    return str(program), site / "keelson_mcp"
