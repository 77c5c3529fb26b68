"""The oneDNN layers against the plain ones."""

import torch

from tokenspool_worker.engines.encoders.onednn import use_onednn


@torch.inference_mode()
def test_moved_layers_give_the_plain_result_also_on_strided_rows():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.Linear(40, 1, bias=False))
    inputs = [torch.randn(3, 7, 24), torch.randn(3, 7, 24)[:, 0], torch.randn(7, 3, 24).transpose(0, 1)]
    expected = [model(rows) for rows in inputs]
    assert use_onednn(model) == torch.backends.mkldnn.is_available()
    for rows, plain in zip(inputs, expected, strict=True):
        torch.testing.assert_close(model(rows), plain)


def test_layers_of_other_types_stay_plain():
    assert not use_onednn(torch.nn.Linear(4, 4, dtype=torch.bfloat16))
