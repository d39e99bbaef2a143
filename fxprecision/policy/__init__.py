"""The model of a policy, its sources and the presets."""

from fxprecision.serialization import old_names

__getattr__ = old_names.forwarder(__name__)
