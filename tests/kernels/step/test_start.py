import os
import subprocess
import sys


def test_the_runtime_compiles_before_anything_else_has(tmp_path):
    code = "from moiety.kernels.step import runtime; runtime.functions()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, check=True)
