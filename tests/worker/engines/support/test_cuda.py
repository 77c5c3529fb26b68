import pynvml
import pytest
import torch

from tests.support.fake_gpu import plug_in
from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.engines.support import cuda
from tokenspool_worker.engines.support.devices import resolve_device

UNUSABLE = [
    ({"driver": "550.54.15"}, r"version 550\.54\.15.* CUDA 13\.0, which needs 580 or newer\. Upgrade"),
    ({"driver": "470.1", "cuda": "12.8"}, "needs 525 or newer"),
    ({"cuda": None}, "has an NVIDIA Test Card, but torch .* without CUDA. Install a CUDA build"),
    ({"cards": [(6, 1)]}, r"compute capability 6\.1.* only for sm_75, .*Install a build"),
    ({"cards": [(13, 0)]}, r"compute capability 13\.0"),
    ({"cuda_error": "CUDA unknown error."}, "CUDA does not start .*: CUDA unknown error. Reboot"),
    ({"nvml_error": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, "differ in version.* Reboot"),
    ({"nvml_error": pynvml.NVML_ERROR_NO_PERMISSION}, "Insufficient Permissions.*/dev/nvidia"),
]


@pytest.mark.parametrize(("machine", "message"), UNUSABLE)
def test_a_gpu_that_torch_cannot_use_is_passed_over_or_refused_with_the_cause(monkeypatch, machine, message):
    plug_in(monkeypatch, **machine)
    assert cuda.usable_gpus() == []
    assert resolve_device(ModelSettings()).type == "cpu"
    with pytest.raises(StartError, match=message):
        resolve_device(ModelSettings(device="cuda"))


@pytest.mark.parametrize("visible", ["", "-1"])
@pytest.mark.parametrize("machine", [machine for machine, _ in UNUSABLE])
def test_a_hidden_gpu_is_no_problem(monkeypatch, machine, visible):
    plug_in(monkeypatch, **machine)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert cuda.gpu_problem() is None


def test_a_variable_that_names_no_card_is_named(monkeypatch):
    plug_in(monkeypatch, cuda_error="No CUDA GPUs are available")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert "CUDA_VISIBLE_DEVICES=7" in cuda.gpu_problem()


def test_only_the_cards_that_torch_has_kernels_for_are_usable(monkeypatch):
    plug_in(monkeypatch, cards=[(8, 9), (7, 0), (12, 1), (13, 0)])
    assert (cuda.usable_gpus(), cuda.gpu_problem()) == ([0, 2], None)
    assert resolve_device(ModelSettings()) == torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_90a", "compute_120"])
    assert cuda.usable_gpus() == [2, 3]


@pytest.mark.parametrize(
    ("vendor", "module", "gpu_image", "expected"),
    [
        ("0x10de", None, False, "driver is not loaded"),
        ("0x10de", "nouveau", False, "driver is not loaded"),
        ("0x10de", "nvidia", True, "this container was not given it"),
        ("0x10de", "nvidia", False, None),
        ("0x10de", "vfio-pci", True, None),
        ("0x8086", None, True, None),
    ],
)
def test_without_nvml_the_pci_bus_tells_whether_a_card_is_meant_for_us(
    monkeypatch, tmp_path, vendor, module, gpu_image, expected
):
    plug_in(monkeypatch, nvml_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    card = tmp_path / "devices/0000:01:00.0"
    card.mkdir(parents=True)
    (card / "vendor").write_text(f"{vendor}\n")
    (card / "class").write_text("0x030200\n")
    if module:
        (tmp_path / module).mkdir()
        (card / "driver").symlink_to(tmp_path / module)
    monkeypatch.setattr(cuda, "_PCI_DEVICES", card.parent)
    monkeypatch.delenv("NVIDIA_DRIVER_CAPABILITIES", raising=False)
    if gpu_image:
        monkeypatch.setenv("NVIDIA_DRIVER_CAPABILITIES", "compute,utility")
    problem = cuda.gpu_problem()
    assert expected in problem if expected else problem is None
