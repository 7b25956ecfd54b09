"""Generating text, and measuring how well a model predicts one."""

from moiety.inference.chat import Chat, Reply
from moiety.inference.chunks import check_same_tokens, checked_context, text_chunks
from moiety.inference.evaluation import Comparison, Estimate, Evaluation, evaluate
from moiety.inference.prompts import Prompts, Turn
from moiety.inference.sampling import Sampling

__all__ = [
    "Chat",
    "Comparison",
    "Estimate",
    "Evaluation",
    "Prompts",
    "Reply",
    "Sampling",
    "Turn",
    "check_same_tokens",
    "checked_context",
    "evaluate",
    "text_chunks",
]
