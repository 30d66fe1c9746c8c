"""Makes a venv with the lower bound of each requirement. Usage: scripts/oldest.py FOLDER

Packages that NOT_OLDEST names, such as "torch", get the version in constraints.txt.
"""

import os
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LEFT_OUT = {"accelerate", "lightning", "monai", "transformers"}  # they need newer versions
# What the oldest s3fs takes. These must agree, and pip would try hundreds of versions to find out.
AWS = ["aiobotocore==2.26.0", "boto3==1.41.5", "botocore==1.41.5"]


def pins() -> list[str]:
    groups = [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
    bounds = (re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", one) for group in groups for one in group)
    versions = {found[1]: found[2] for found in bounds if found}
    usual = dict(re.findall(r"(?m)^([\w-]+)==(.*)", (ROOT / "constraints.txt").read_text()))
    versions |= {name: usual[name] for name in os.environ.get("NOT_OLDEST", "").split()}
    return [f"{name}=={version}" for name, version in versions.items()]


def main(folder: Path) -> None:
    if not (pip := folder / "bin" / "pip").exists():
        venv.create(folder, with_pip=True)
    (constraints := folder / "constraints.txt").write_text("\n".join([*pins(), *AWS]))
    own, *tools = (one for one in PROJECT["optional-dependencies"]["dev"] if one not in LEFT_OUT)
    own = own.replace("cluster,", "")  # ray[default] needs a newer aiohttp
    tools.append("grpcio")  # for the tests that watch the object store
    wanted = ["-e", own.replace(PROJECT["name"], str(ROOT)), *tools]
    sys.exit(subprocess.run([pip, "install", "--quiet", "-c", constraints, *wanted]).returncode)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
