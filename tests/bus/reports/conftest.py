from tests.agents.conftest import lite, rig

__all__ = ["lite", "rig"]
