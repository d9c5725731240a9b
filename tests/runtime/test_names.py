"""Names and messages that mean something to C++, CUDA or the generated Python."""

import pytest
import torch


def test_arguments_may_hide_the_modules_own_names(samples, device):
    x = torch.tensor([1, 2], dtype=torch.int32, device=device)
    given = {"_tracing": 10, "_builtins": 100, "isinstance": 1000}
    assert samples._2nd(x, x, **given).tolist() == [1111, 1124]
    assert samples._2nd(Tensor=x, _1=2, **given).tolist() == [1122, 1124]
    assert samples._2nd(3, x).tolist() == [3, 6]


def test_a_kernels_tensors_sizes_and_indices_may_have_any_names(sized, device):
    rows = torch.tensor([[1, 2], [3, 4]], device=device)
    places = torch.tensor([1, 0], device=device)
    assert sized.define(stage=rows, kT=places, template=10).tolist() == [70, 30]


@pytest.mark.parametrize(
    ("row", "message"),
    [([0] * 5, '%s {} {{ }} */ \\ "π" { (Tile = 5)'), ([7], "%n {0} }{ ??/ (")],
)
def test_a_kernels_messages_stay_text(sized, device, row, message):
    rows = torch.tensor([row], device=device)
    with pytest.raises(RuntimeError) as raised:
        sized.define(rows, rows.new_zeros(1))
        sized.synchronize()
    assert f"define: {message}" in str(raised.value)
