"""What recipes on a pretrained text model share.

encoder      Loads a model and its tokenizer, and gives it a head.
model        Chooses the kind of batches that suits a model.
batches      Pads or packs rows, and computes their logits.
tokens       From texts to tokens.
corpus       The cache of a run's sets.
inputs       The table or the lines that `predict` reads.
labels       What a text's labels are.
tagging      From words to windows of tokens, and from their scores to tags and spans.
words        How the training data splits text into words.
vocabulary   A translator's vocabulary, its added characters and its language codes.
translating  From a raw line to its translation. It is also the script of a translator's export.
bleu         BLEU and chrF.
causal       A causal model's packed batches, loss and generation.
chat         From a chat to tokens, and which of those are the assistant's.
fused_loss   A cross-entropy that never holds all the logits.
"""

# These imports are the public names, which docs/api.md lists.
# ruff: noqa: F401
# mypy: implicit-reexport

from common.text.batches import IGNORED, Batch, Collator, Layout, Row, Tokens, count_targets, logits_of
from common.text.corpus import (
    Corpus,
    Examples,
    cached_corpus,
    digest_sets,
    plainly_named,
    sets_to_score,
    write_sets,
)
from common.text.cpu_dropout import use_cpu_dropout
from common.text.demos import bilingual_sentences, language_lessons, shop_messages, travel_notes
from common.text.encoder import (
    Encoder,
    digest_tokenizer,
    head_of,
    renaming_advice,
    save_model,
    save_tokenizer,
)
from common.text.export import made_up_texts, prepare_export
from common.text.fused_loss import fused_cross_entropy
from common.text.inputs import predict_sources, predict_texts
from common.text.labels import LabelCensus, Labels, lone_label
from common.text.model import TextModel
from common.text.tokens import Tokeniser
from common.text.words import learn_words
