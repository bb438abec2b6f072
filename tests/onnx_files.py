"""Small graphs, written with ONNX's own library."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

TABLE = np.arange(1200, dtype=np.float32).reshape(300, 4)
GRAPHS = {
    "lookup": "g (int64[n, t] ids) => (float[n, t, 4] rows) { rows = Gather(table, ids) }",
    "total": """g (float[2, k] x, float scale) => (float total) {
        all = ReduceSum<keepdims = 0>(x)
        total = Mul(all, scale)
    }""",
    "running": "g (float[t] x) => (float[t] y) <int64 axis = {0}> { y = CumSum(x, axis) }",
    "echo": "g (string[n] text) => (string[n] same) { same = Identity(text) }",
    "listed": "g (seq(float[n]) xs) => (int64 count) { count = SequenceLength(xs) }",
}


def write_graph(path, name, external=False):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {GRAPHS[name]}')
    if name == "lookup":
        model.graph.initializer.append(numpy_helper.from_array(TABLE, "table"))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="weights.bin")
    return path
