import stat

from keelson_mcp.host import Host


async def test_a_boot_repairs_the_homes_modes_but_not_a_servers_files_or_a_links_target(keelson):
    async with Host(keelson.home):
        pass
    home, outside = keelson.home, keelson.project / "notes"
    (home / "servers/a").mkdir(parents=True)
    (home / "logs").mkdir(exist_ok=True)
    for file in (outside, home / "servers/a/own", home / "logs/a.log"):
        file.touch()
    (home / "link").symlink_to(outside)
    changes = {
        home: (0o755, 0o700),
        home / "ledger.key": (0o644, 0o600),
        home / "ledger.head": (0o000, 0o600),
        home / "config.toml": (0o444, 0o400),
        home / "logs/a.log": (0o666, 0o600),
        home / "logs": (0o577, 0o700),
        home / "servers/a": (0o777, 0o700),
        home / "servers/a/own": (0o644, 0o644),
        outside: (0o644, 0o644),
    }
    for path, (before, _) in changes.items():
        path.chmod(before)
    async with Host(home):
        found = {path: stat.S_IMODE(path.stat().st_mode) for path in changes}
    assert found == {path: after for path, (_, after) in changes.items()}
