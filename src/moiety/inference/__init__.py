"""Generating text."""

from moiety.inference.chat import Chat, Reply
from moiety.inference.prompts import Prompts
from moiety.inference.sampling import Sampling

__all__ = ["Chat", "Prompts", "Reply", "Sampling"]
