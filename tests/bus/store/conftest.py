from tests.agents.conftest import rig  # noqa: F401
