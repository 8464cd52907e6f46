"""A runtime whose model writes what a test tells it to."""

import numpy as np
import torch

from clikart_trt import KVCache, LayerSpec, Runtime
from clikart_trt.backends.base import Backend
from clikart_trt.specs import Limits


class Script(Backend):
    """Prefers `reply` after any prompt, and then the end token. One request at a time."""

    def __init__(self, tokenizer):
        self.tokenizer, self.reply, self._start = tokenizer, "", 0
        self.prompt = []

    def forward(self, batch):
        if batch.positions[0] == 0:
            self.prompt = batch.input_ids.tolist()
        parts = self.reply.split("\0")  # which keeps a tag from being one token
        ids = [t for part in parts for t in self.tokenizer.encode(part, add_special_tokens=False)]
        logits = torch.zeros(len(batch.logit_rows), len(self.tokenizer))
        logits[:, self.tokenizer.eos_token_id] = 30
        for row, at in enumerate(
            np.array(batch.positions)[batch.logit_rows] + 1 - len(self.prompt)
        ):
            if at < len(ids):
                logits[row, ids[at]] = 60
        return [logits]


def scripted(tokenizer):
    limits = Limits(max_sequences=4, max_seq_len=2048, max_tokens=2048)
    cache = KVCache([LayerSpec(kv_heads=1, head_dim=16)], 4, 2048, device="cpu", prefix_reuse=False)
    options = {"limits": limits, "vocab": len(tokenizer), "backend_name": "script"}
    return Runtime(cache, Script(tokenizer), tokenizer=tokenizer, **options)
