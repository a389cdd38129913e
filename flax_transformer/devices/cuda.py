"""Why JAX does not use the NVIDIA card that a machine has, and what would mend that."""

import re
import shutil
import subprocess
from collections.abc import Mapping
from importlib import metadata
from typing import NamedTuple

import jax

from flax_transformer.errors import InputError, warn

# For each CUDA release that JAX is built for: the oldest driver and compute capability it takes.
NEEDS = {13: (580, 7.5), 12: (525, 5.2)}
QUERY = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]


class Gpu(NamedTuple):
    name: str
    driver: int
    capability: float

    def lacks_for(self, cuda: int) -> str | None:
        """What this CUDA release needs and the machine does not have, if anything."""
        driver, capability = NEEDS[cuda]
        if self.capability < capability:
            return f"CUDA {cuda} needs compute capability {capability}, not {self.capability}"
        if self.driver < driver:
            return f"CUDA {cuda} needs driver {driver} or later, not {self.driver}"
        return None


def start_devices() -> None:
    """If a plugin loads but cannot open its card, JAX raises an error and does not use the CPU."""
    try:
        jax.default_backend()
    except (RuntimeError, AssertionError) as error:
        said = str(error) or "JAX_PLATFORMS names a kind of device that is not here; unset it"
        raise InputError("\n".join(filter(None, [_diagnose(), said]))) from error


def warn_of_unused_gpu() -> None:
    if problem := unused_gpu():
        warn(problem)


def unused_gpu() -> str | None:
    """What keeps JAX from this machine's card, if it has one. This starts JAX's devices."""
    asked_for_cpu = jax.config.values["jax_platforms"] == "cpu"
    if asked_for_cpu or jax.default_backend() != "cpu":
        return None
    return _diagnose()


def _diagnose() -> str | None:
    if not shutil.which(QUERY[0]):
        return None
    answer = subprocess.run(QUERY, capture_output=True, text=True)
    said = (answer.stdout + answer.stderr).strip().partition("\n")[0]
    if not (found := re.fullmatch(r"(.+), (\d+)[\d.]*, (\d+\.\d+)", said)):
        return f"JAX finds no GPU, and neither does nvidia-smi, which says: {said}"
    gpu = Gpu(found[1], int(found[2]), float(found[3]))
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    return f"JAX cannot use this machine's {gpu.name}: {why_unused(gpu, installed)}"


def why_unused(gpu: Gpu, installed: Mapping[str, str]) -> str:
    """The cause and its remedy. `installed` gives each package's version."""
    fitting = [cuda for cuda in NEEDS if not gpu.lacks_for(cuda)]
    if not fitting:
        return str(gpu.lacks_for(min(NEEDS)))
    plugins = [cuda for cuda in NEEDS if f"jax-cuda{cuda}-plugin" in installed]
    # A plugin that is there already is kept, since PyTorch may share its CUDA libraries.
    best = min(set(fitting) & set(plugins), default=max(fitting))
    version = installed["jaxlib"]
    remedy = f'pip install "jax[cuda{best}]=={version}"'
    for other in set(plugins) - {best}:
        remedy = f"pip uninstall jax-cuda{other}-plugin jax-cuda{other}-pjrt, then {remedy}"

    if not plugins:
        return f"JAX's CUDA plugin is not installed; run {remedy}"
    if len(plugins) > 1:
        return f"the plugins for CUDA 12 and 13 are both installed, and clash; run {remedy}"
    if plugins != [best]:
        return f"{gpu.lacks_for(plugins[0])}; run {remedy}"
    if (stale := installed[f"jax-cuda{best}-plugin"]) != version:
        return f"its CUDA plugin is of version {stale}, but jaxlib is of {version}; run {remedy}"
    return (
        "its CUDA plugin did not start; check that CUDA_VISIBLE_DEVICES shows the card, and set "
        "JAX_PLATFORMS=cuda to see the plugin's own error"
    )
