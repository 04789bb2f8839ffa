import pytest

CLASSES = """import missing
class Mixin:
    def hook(self): return 1
    def keys(self): return []
class Base:
    level = 1
    def hook(self): return 2
    def show(self): return self.level, self.hook()
class Kid(Base):
    level = 2
    def own(self): ...
class Both(  # The mixin comes first, so its hook wins.
    Mixin,
    Kid,
    metaclass=type,
): ...
class Table(Mixin, dict[str, int]): ...
class Plugin(missing.Base):
    def handle(self): ...
class Apart:
    level = 3
"""


@pytest.fixture(autouse=True)
def files(project):
    project.write({"m.py": CLASSES})


async def test_class_attributes_and_the_members_of_mixins_are_renamed_with_what_they_override(project):
    assert await project.uses("Kid.level") == {"via_overrides": "m.py:6 m.py:8"}
    assert await project.uses("Mixin.hook") == {"via_overrides": "m.py:7 m.py:8"}
    await project.rename("Base.level", "depth")
    await project.rename("Base.hook", "step")
    assert project.read("m.py")["m.py"] == CLASSES.replace("level", "depth", 3).replace("hook(", "step(")


async def test_the_attributes_of_classes_inside_functions_override_too(project):
    local = """import m
def test():
    class First(m.Kid): ...
    class Second(First):
        level = 4
    class Third(m.Base):
        def __init__(self):
            self.level = 5
            print(self.level)
    level = 6
"""
    project.write({"local.py": local})
    await project.rename("Kid.level", "depth")
    assert project.read("local.py")["local.py"] == local.replace("level", "depth", 3)


async def test_a_rename_may_neither_end_nor_begin_an_override(project):
    for name, new_name, code, said in [
        ("Mixin.keys", "names", "cannot_rename", "builtins.pyi"),
        ("own", "show", "name_conflict", "class Kid"),
        ("show", "own", "name_conflict", "class Kid"),
        ("own", "keys", "name_conflict", "class Both"),
    ]:
        refusal = await project.refusal(name, new_name)
        assert (refusal.code, said in refusal.message) == (code, True), (name, new_name, refusal)


async def test_a_base_that_cannot_be_found_is_named(project):
    assert "cannot be found" not in (await project.symbol("own"))["basis"]
    assert "missing.Base cannot be found" in (await project.symbol("handle"))["basis"]
    assert "missing.Base cannot be found" in await project.rename("handle", "serve")
