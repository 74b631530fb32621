import importlib.util

from benchmarks import compat
from tests.benchmarks.test_benchmarks import TOY, table_rows


def test_each_shim_agrees_with_the_op_and_gives_a_row_per_dtype(capsys):
    compat.main(TOY)
    shims = ["dcn_v2", "mmcv, DCN v2", "mmcv, DCN v1"] if importlib.util.find_spec("mmcv") else ["dcn_v2"]
    rows = [row[:2] for row in table_rows(capsys.readouterr().out)]
    assert rows == [[shim, dtype] for shim in shims for dtype in ("fp32", "fp16")]
