import os
import platform
import subprocess
import sys

import pytest

# Prints the page faults of a third round of ten blocks of 8 MiB.
PROGRAM = """
import resource
from detector.cli.allocator import keep_freed_memory
keep_freed_memory()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**23 for _ in range(10)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_reused_unless_the_user_has_tuned_the_allocator():
    def faults(**variables):
        others = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
        return int(subprocess.check_output([sys.executable, "-c", PROGRAM], env=others | variables))

    assert 10 * faults() < faults(MALLOC_TRIM_THRESHOLD_="0")
