"""Packed batches and the chunked loss, against transformers' own loss, row by row."""

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from common.runtime import InputError
from common.text import IGNORED, fused_loss
from common.text.causal import CausalModel
from toy.language import new_decoder

FAMILIES = [
    ("llama", {}, True, True),
    ("gpt2", {}, True, True),
    ("mistral", {"sliding_window": 4}, True, True),
    ("gemma2", {"attn_logit_softcapping": None}, True, False),
    ("granite", {"logits_scaling": 4.0}, True, False),
    ("bloom", {}, False, True),
    ("mamba", {}, False, True),
]


def some_rows():
    chance, rows = np.random.default_rng(0), []
    for lengths in ([5, 1, 10], [16], [3, 7]):
        tokens = [chance.integers(0, 260, length + 1) for length in lengths]
        rows.append(
            [(each[:-1], np.where(np.arange(len(each) - 1) % 3 == 1, IGNORED, each[1:])) for each in tokens]
        )
    return rows


def own_loss(model, inputs, targets):
    """The model's own mean, as a sum."""
    ids, labels = torch.tensor([[*inputs, 0]]), torch.tensor([[IGNORED, *targets]])
    return model(input_ids=ids, labels=labels).loss * (targets != IGNORED).sum()


@pytest.mark.parametrize(("family", "changes", "packs", "fuses"), FAMILIES)
def test_the_loss_and_its_gradient_are_those_of_transformers(family, changes, packs, fuses, monkeypatch):
    monkeypatch.setitem(fused_loss._CHUNK_FLOATS, "cpu", 1)
    model, rows = new_decoder(family, **changes).eval(), some_rows()
    causal = CausalModel(model, 16)
    assert (causal.packs, causal.fuses) == (packs, fuses)
    expected = [sum(own_loss(model, *piece) for piece in row) for row in rows]
    gradients = torch.autograd.grad(sum(expected), list(model.parameters()))
    for keeps_rows in (True, False):
        batch = causal.collator(keeps_rows)(rows)
        with torch.no_grad():
            sums, counts = zip(*causal.row_losses(batch), strict=True)
        assert sums == pytest.approx([each.item() for each in expected], rel=1e-5) and counts == (11, 11, 7)
        loss = causal.loss_sum(batch)
        assert loss.item() == pytest.approx(sum(expected).item(), rel=1e-5)
        torch.testing.assert_close(
            torch.autograd.grad(loss, list(model.parameters())), gradients, rtol=1e-3, atol=1e-3
        )
    padded = causal.collator(False, torch.device("cuda"))(rows)
    assert causal.loss_sum(padded).item() == pytest.approx(loss.item(), rel=1e-5)


def test_no_tensor_holds_all_the_logits(monkeypatch):
    monkeypatch.setitem(fused_loss._CHUNK_FLOATS, "cpu", 1)
    causal, sizes = CausalModel(new_decoder(vocab_size=5000), 16), []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    with Watching():
        causal.loss_sum(batch := causal.collator(True)(some_rows())).backward()
        causal.row_losses(batch)
    assert max(sizes) == 16 * 5000 < len(batch["targets"]) * 5000


def test_a_model_that_looks_ahead_is_refused():
    config = transformers.BertConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.3
    )
    with pytest.raises(InputError, match="not causal"):
        CausalModel(transformers.BertLMHeadModel(config), 16)


def test_a_batch_is_continued_as_each_prompt_alone_and_past_the_context():
    model = new_decoder("gpt2", n_positions=16).eval()
    causal, prompts = CausalModel(model, 16), [[3, 4, 5, 6, 7, 8], [9], list(range(20))]
    together = causal.continued(prompts, 25, [259], 0)
    assert together == [causal.continued([prompt], 25, [259], 0)[0] for prompt in prompts]
    assert (
        together[1][:15]
        == model.generate(torch.tensor([[9]]), max_new_tokens=15, eos_token_id=259)[0, 1:].tolist()
    )
    stop = together[0][3]
    assert causal.continued(prompts, 25, [stop], 0)[0] == together[0][: together[0].index(stop) + 1]
