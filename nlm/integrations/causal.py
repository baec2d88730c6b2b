"""The names that release 0.1.0 wrote into pickles of converted models."""

from nlm.deferred.settings import Settings
from nlm.integrations.huggingface import _blank
from nlm.integrations.recorder import causal_loss

__all__ = ["Settings", "_blank", "causal_loss"]
