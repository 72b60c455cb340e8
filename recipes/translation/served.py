"""Translates with the CTranslate2 model in this file's folder, through ctranslate2 and transformers alone.

`samestep export` copies this file into that folder as translate.py: import it, or pipe lines through it.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ctranslate2
from transformers import AutoTokenizer


class Translator:
    def __init__(
        self, folder: str | Path = Path(__file__).parent, device: str = "auto", **options: Any
    ) -> None:
        """`options` are those of ctranslate2.Translator, such as compute_type="int8"."""
        self.model = ctranslate2.Translator(str(folder), device, **options)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(Path(folder, "tokenizer"))
        self.settings = json.loads(Path(folder, "serving.json").read_bytes())

    def __call__(self, lines: Sequence[str], src: str = "", tgt: str = "", **options: Any) -> list[str]:
        """A translation for each line. Name the languages if there are several. See also `search`."""
        filled = [line.strip() for line in lines if line.strip()]
        found = (self._text(tokens) for tokens, _ in self.search(filled, src, tgt, **options))
        return [next(found) if line.strip() else "" for line in lines]

    def search(self, texts: Sequence[str], src: str = "", tgt: str = "", **options: Any) -> list[Any]:
        """Each text's tokens, and its whole result. `options` are translate_batch's, such as beam_size=1."""
        tokenizer, settings, direction = self.tokenizer, self.settings, self._direction(src, tgt)
        if direction["source_code"]:
            tokenizer.src_lang = direction["source_code"]
        sources = [
            tokenizer.convert_ids_to_tokens(tokenizer.encode(direction["prefix"] + text)) for text in texts
        ]
        longest = max(map(len, sources), default=0)
        if longest > settings["max_length"] + len(tokenizer.encode(direction["prefix"])):
            raise ValueError(f"a text has over {settings['max_length']} tokens; split it into sentences")
        usual = {
            "target_prefix": [direction["target_prefix"]] * len(texts)
            if direction["target_prefix"]
            else None,
            "beam_size": settings["beams"],
            "length_penalty": settings["length_penalty"],
            "max_decoding_length": min(3 * longest + 10, settings["longest_output"]) - 1,
            "min_decoding_length": 0,
            "max_input_length": 0,
            "max_batch_size": 64,
        }
        results = self.model.translate_batch(sources, **usual | options)
        # The prefix's first token starts the decoder, and the others are written. A translation that never
        # ends is cut by its own source's length, and not by the longest's.
        forced = len(direction["target_prefix"][1:])
        pairs = zip(sources, results, strict=True)
        return [(result.hypotheses[0][forced : 3 * len(source) + 9], result) for source, result in pairs]

    def _direction(self, src: str, tgt: str) -> dict[str, Any]:
        known = self.settings["directions"]
        fitting = [d for d in known if src in ("", d["languages"][0]) and tgt in ("", d["languages"][1])]
        if len(fitting) != 1:
            raise ValueError(f"choose a source and a target language of {[d['languages'] for d in known]}")
        return fitting[0]

    def _text(self, tokens: list[str]) -> str:
        ids = self.tokenizer.convert_tokens_to_ids(
            [token for token in tokens if not token.startswith("<unused ")]
        )
        return " ".join(self.tokenizer.decode(ids, skip_special_tokens=True).splitlines()).strip()


if __name__ == "__main__":
    print(*Translator()(list(sys.stdin), *sys.argv[1:]), sep="\n")
