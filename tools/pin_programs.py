"""Chooses the packages of PostgreSQL's programs anew, and writes them with their checksums to pg/programs.toml."""

import asyncio
from pathlib import Path

import rattler
from rattler.exceptions import SolverError

PINS = Path(__file__).parents[1] / "src/pgsub/pg/programs.toml"
MAJORS = range(10, 19)
OLDEST_SYSTEMS = {
    "linux-64": ("__glibc", "2.28"),
    "linux-aarch64": ("__glibc", "2.28"),
    "osx-64": ("__osx", "11.0"),
    "osx-arm64": ("__osx", "11.0"),
}


def system(name: str, version: str) -> rattler.GenericVirtualPackage:
    return rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))


async def main() -> None:
    gateway = rattler.Gateway()
    lines = ["# conda-forge's packages for each platform and major version. tools/pin_programs.py writes this file."]
    checksums = {}
    for platform, oldest in OLDEST_SYSTEMS.items():
        section = []
        for major in MAJORS:
            try:
                records = await rattler.solve(
                    ["conda-forge"],
                    [f"postgresql {major}.*", "tzdata"],
                    gateway,
                    [platform, "noarch"],
                    virtual_packages=[system(*oldest), system("__unix", "0")],
                )
            except SolverError:
                print(f"there is no PostgreSQL {major} for {platform}")
                continue
            packages = {f"{each.subdir}/{each.file_name}": each.sha256.hex() for each in records}
            checksums |= packages
            section += [f"{major} = [", *(f'    "{name}",' for name in sorted(packages)), "]"]
        lines += [f"\n[{platform}]", *section] if section else []
    lines += ["\n[sha256]", *(f'"{name}" = "{checksums[name]}"' for name in sorted(checksums))]
    PINS.write_text("\n".join(lines) + "\n")


asyncio.run(main())
