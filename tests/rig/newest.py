"""Make an official vLLM wheel run on a CPU: python -m tests.rig.newest FOLDER

FOLDER holds the unpacked wheel, which has no CPU kernels. It borrows those of the installed CPU
build. This is a test rig, and never a way to serve.
"""

import re
import sys
from importlib.util import find_spec
from pathlib import Path


def main(folder):
    for library in Path(find_spec("vllm").origin).parent.glob("_C*.so"):
        link = folder / "vllm" / library.name
        link.unlink(missing_ok=True)
        link.symlink_to(library)
    # vLLM picks its CPU platform by this suffix.
    (metadata,) = folder.glob("vllm-*.dist-info/METADATA")
    marked = re.sub(r"(?m)^(Version: [\d.]+)$", r"\1+cpu", metadata.read_text(), count=1)
    # The installer may have linked this file to its cache.
    metadata.unlink()
    metadata.write_text(marked)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
