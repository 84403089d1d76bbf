"""A run's settings, from a YAML file and flags. Checking them needs neither atroposlib nor torch."""

from kernelbench_env.settings.environment import EnvSettings
from kernelbench_env.settings.inference import ServerSettings
from kernelbench_env.settings.loading import Config, load_config, split_flags

__all__ = ["Config", "EnvSettings", "ServerSettings", "load_config", "split_flags"]
