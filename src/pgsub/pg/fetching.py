"""A program that installs one version's pinned packages into a folder. rattler checks each against its checksum.

It is a process of its own, since rattler starts threads and pgsub's processes fork.
"""

import asyncio
import os
import sys
import tempfile
import tomllib
from importlib.resources import files
from pathlib import Path

import rattler


def _record(package: str, checksum: str) -> rattler.RepoDataRecord:
    platform, file_name = package.split("/")
    name, version, build = file_name.removesuffix(".conda").removesuffix(".tar.bz2").rsplit("-", 2)
    described = rattler.PackageRecord(
        name, version, rattler.BuildString(build), 0, platform, sha256=bytes.fromhex(checksum)
    )
    channel = rattler.Channel("conda-forge").base_url
    return rattler.RepoDataRecord(described, file_name, channel + package, channel)


async def _records(major: str, downloads: Path) -> list[rattler.RepoDataRecord]:
    """A platform with no pins of its own gets the same version of PostgreSQL, with the checksums of the index."""
    pins = tomllib.loads((files(__package__) / "programs.toml").read_text())
    platform = str(rattler.Subdir.current())
    if not (packages := pins.get(platform, pins["linux-64"]).get(major)):
        sys.exit("this release of pgsub knows no such package, so install it yourself and put it on PATH")
    records = [_record(package, pins["sha256"][package]) for package in packages]
    if platform in pins:
        return records
    version = next(each.version for each in records if each.name.normalized == "postgresql")
    wanted = [f"postgresql =={version}", "tzdata"]
    system = rattler.VirtualPackage.detect()
    return await rattler.solve(["conda-forge"], wanted, rattler.Gateway(downloads), virtual_packages=system)


def main(major: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as downloads:
        records = asyncio.run(_records(major, Path(downloads)))
        asyncio.run(rattler.install(records, folder, Path(downloads), show_progress=False))
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
