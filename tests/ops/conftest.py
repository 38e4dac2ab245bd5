import jax
import pytest

from jaxrec.distributed.devices import Devices


@pytest.fixture(params=["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def hopper(request):
    """Runs Mosaic GPU kernels on a Hopper GPU, or in an interpreter that raises on races and stray reads."""
    if request.param == "gpu":
        if Devices().hardware.capability != 9:
            pytest.skip("needs Hopper")
        yield
        return
    if jax.__version_info__ < (0, 12):
        pytest.skip("interpreting needs JAX 0.12")
    from jax.experimental.pallas import mosaic_gpu

    with mosaic_gpu.force_gpu_interpret_mode(mosaic_gpu.InterpretGPUParams(detect_races=True)):
        yield
