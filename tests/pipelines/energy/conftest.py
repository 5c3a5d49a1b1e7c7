import onnx.parser
import pytest

from ...support import fake_meters


@pytest.fixture(autouse=True)
def hidden_real_meters(monkeypatch, tmp_path):
    fake_meters.hide_real_meters(monkeypatch, tmp_path)


@pytest.fixture
def supply():
    return fake_meters.FakePowerSupply()


@pytest.fixture
def write_model(tmp_path):
    def write(signature, body, opset=17):
        path = tmp_path / f"model {len(list(tmp_path.glob('*.onnx')))}.onnx"
        header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
        onnx.save(onnx.parser.parse_model(f"{header} graph {signature} {{ {body} }}"), path)
        return path

    return write


@pytest.fixture
def write_matmul_model(write_model):
    """Writes a model that squares a matrix, so its cost is cubic in `size`."""

    def write(size):
        square = f"float[batch,{size},{size}]"
        return write_model(f"({square} x) => ({square} y)", "y = MatMul(x, x)")

    return write
