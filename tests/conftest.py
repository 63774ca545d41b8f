import gc
import os

import mock_gpu
import pytest
import simulator as simulator_package
import torch
from hypothesis import HealthCheck, Phase, settings

import pymask
from pymask._attention import choice
from pymask._backends import extension
from pymask._lazy import storage

REQUIRE_CUDA = os.environ.get("PYMASK_REQUIRE_CUDA") == "1"

# A fixed seed by default; PYMASK_TEST_EXAMPLES runs more, and fresh ones.
_examples = os.environ.get("PYMASK_TEST_EXAMPLES")
settings.register_profile(
    "pymask",
    max_examples=int(_examples or (40 if mock_gpu.IS_ACTIVE else 200)),
    # Shrinking a seed explains nothing, and on a GPU it takes minutes.
    phases=[Phase.explicit, Phase.generate],
    derandomize=_examples is None,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("pymask")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="fewer random cases, and no slow test")


def pytest_configure(config):
    if config.getoption("quick"):
        settings.register_profile("quick", settings(), max_examples=24)
        settings.load_profile("quick")
    # Random cases are mistakes on purpose. The tests of the warning and of the manual make it an error.
    config.addinivalue_line("filterwarnings", "ignore::pymask.MaskWarning")
    if not pymask.build_info()["native"]:
        raise pytest.UsageError(f"the tests need pymask._C, but {extension.import_problem}")
    if REQUIRE_CUDA and not (torch.cuda.is_available() and pymask.build_info()["cuda"]):
        raise pytest.UsageError("PYMASK_REQUIRE_CUDA=1 needs a GPU and a build with CUDA kernels")
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    # MKL's first call of each of these can be imprecise on several threads, so one thread makes it.
    for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.tanh, torch.sqrt, torch.erf):
        function(torch.ones(1)), function(torch.ones(1, dtype=torch.float64))
    if simulator_package.SANITIZED:
        extension.kernels = simulator_package.load().extension


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all of torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_collection_modifyitems(config, items):
    for item in items:
        is_slow = any(map(item.get_closest_marker, ("slow", "toolchain", "download")))
        if config.getoption("quick") and (is_slow or "fresh_dynamo" in item.fixturenames):
            item.add_marker(pytest.mark.skip("too slow for a quick run"))
        if mock_gpu.IS_ACTIVE and (marker := item.get_closest_marker("real_gpu")):
            item.add_marker(pytest.mark.skip(f"the mock GPU cannot serve it: {marker.args[0]}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    is_excused = mock_gpu.IS_ACTIVE and item.get_closest_marker("real_gpu")
    if REQUIRE_CUDA and report.skipped and item.get_closest_marker("gpu") and not is_excused:
        report.outcome, report.longrepr = "failed", f"skipped under PYMASK_REQUIRE_CUDA=1: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    # A silent fallback would let a kernel's test pass without the kernel.
    monkeypatch.setenv("PYMASK_BACKEND", "native")
    torch.manual_seed(0)


@pytest.fixture
def simulator(monkeypatch):
    """Runs the CUDA sources, on the CPU, in place of the CPU kernels."""
    loaded = simulator_package.load()
    loaded.reset()
    monkeypatch.setattr(extension, "kernels", loaded)
    return loaded


@pytest.fixture
def ptx_simulator(simulator):
    """Like `simulator`, but runs and counts the PTX that nvcc makes."""
    if simulator_package.SANITIZED:
        pytest.skip("the sanitizers check the source")
    if not simulator_package.NVCC and os.environ.get("PYMASK_BUILD_CUDA") != "1":
        pytest.skip("needs nvcc")
    simulator.use_ptx()
    return simulator


_SIMULATED = [pytest.param(name, marks=pytest.mark.toolchain) for name in ("simulated", "ptx")]
_CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", _CUDA])
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture(params=["cpu", *_SIMULATED, _CUDA])
def kernel_device(request):
    """Like `device`, and twice more on the CPU: with the CUDA sources, and with their PTX."""
    if fixture := {"simulated": "simulator", "ptx": "ptx_simulator"}.get(request.param):
        request.getfixturevalue(fixture)
    return torch.empty(0, device="cpu" if fixture else request.param).device


@pytest.fixture(params=["native", "python"])
def backend(request):
    return request.param


@pytest.fixture
def nothing_is_small(monkeypatch):
    """Makes "auto" choose on a GPU as it does for long sequences."""
    for name in ("_FEW_FUSED_SCORES", "_FEW_BUILT_SCORES"):
        monkeypatch.setattr(choice, name, 0)


@pytest.fixture
def never_built(monkeypatch):
    """Fails the test if anything needs the cells of a lazy mask."""
    monkeypatch.setattr(storage, "written", lambda *_: pytest.fail("a lazy mask was built"))


@pytest.fixture
def fresh_dynamo():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()
