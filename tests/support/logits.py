"""A model's logits from transformers, and from steps of every shape."""

import torch
from transformers import AutoModelForCausalLM

from headrace.stages.decode.batch import MAX_PENDING_TOKENS, Row, SavedState, StateUse
from support.tiny import VOCABULARY_SIZE


def reference(checkpoint):
    model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32, attn_implementation="eager")
    model.requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens])).logits[0]


def random_tokens(rng, count):
    return [rng.randrange(VOCABULARY_SIZE) for _ in range(count)]


def run_in_chunks(model, sequences, rng):
    """The logits of every position, from steps that mix chunks of all sizes over scattered pages."""
    free = rng.sample(range(min(model.page_count, model.hybrid.window_pages or model.page_count)), 16 * len(sequences))
    saved = [None] * len(sequences)
    tables = [free[index :: len(sequences)] for index in range(len(sequences))]
    found = [[] for _ in sequences]
    while unfinished := [index for index, tokens in enumerate(sequences) if len(found[index]) < len(tokens)]:
        rng.shuffle(unfinished)
        rows = []
        for index in unfinished:
            start = len(found[index])
            chunk = sequences[index][start : start + rng.choice([1, 1, 3, 16, 41, 150])]
            rows.append(Row(chunk, start, tables[index], len(chunk), tables[index]))
            if model.hybrid.state_slots:  # The state is saved some way before the row's end, as it is for drafts.
                save = SavedState(index, start + len(chunk) - rng.randint(0, min(len(chunk), MAX_PENDING_TOKENS)))
                rows[-1].state, saved[index] = StateUse(saved[index], [save]), save
        logits = model.logits(model.forward(rows)).split([row.outputs for row in rows])
        for index, part in zip(unfinished, logits, strict=True):
            found[index].extend(part)
    return [torch.stack(each) for each in found]
