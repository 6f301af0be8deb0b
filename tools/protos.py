"""Generate the classes of wire.proto: python -m tools.protos"""

import subprocess
from pathlib import Path

from uv import find_uv_bin

# The last protoc whose code does not check the runtime's version, so that it loads under any protobuf that we allow.
_PROTOC = ["--python=3.11", "--with=setuptools<80", "--from=grpcio-tools==1.62.3", "python", "-m", "grpc_tools.protoc"]

if __name__ == "__main__":
    arguments = ["-I.", "--python_out=.", "--pyi_out=.", "jaxship/formats/wire.proto"]
    subprocess.run(
        [find_uv_bin(), "tool", "run", *_PROTOC, *arguments], cwd=Path(__file__).parents[1] / "exporter", check=True
    )
