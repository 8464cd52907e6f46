"""From prompts to completions: scheduling, sampling and text."""

from clikart_trt.generation.asynchronous import AsyncEngine, OverloadedError
from clikart_trt.generation.chat.parser import ToolCall
from clikart_trt.generation.engine import Engine
from clikart_trt.generation.logprobs import TokenLogprob
from clikart_trt.generation.loop import StepError
from clikart_trt.generation.params import RequestError, SamplingParams
from clikart_trt.generation.request import Completion, Delta, Request

__all__ = [
    "AsyncEngine",
    "Completion",
    "Delta",
    "Engine",
    "OverloadedError",
    "Request",
    "RequestError",
    "SamplingParams",
    "StepError",
    "TokenLogprob",
    "ToolCall",
]
