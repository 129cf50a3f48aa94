import pytest

from silva_jax.solvers.staging import platforms


@pytest.fixture(autouse=True)
def set_platform(monkeypatch):
    """Select the rewrites of a CPU without bfloat16, or of the platform that a test passes."""

    def set_platform(name, has_bfloat16=False):
        platform = platforms.Platform(name, has_bfloat16)
        monkeypatch.setattr(platforms, "detect_platform", lambda: platform)

    set_platform("cpu")
    return set_platform
