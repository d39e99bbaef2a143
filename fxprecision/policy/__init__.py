"""The model of a policy, its sources and the presets."""

from fxprecision import released

__getattr__ = released.forwarder(__name__)
