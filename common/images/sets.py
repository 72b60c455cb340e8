"""The sets of images that a run trains on, scores or packs, and how many bits of 16-bit images are in use."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from common.files import account, count_shared, hold_out, on_disk, table_format
from common.files.cache import cache_folder
from common.files.labels import look_alikes, warn_of_lone_labels
from common.files.store_paths import StorePath, is_packed
from common.formats.image_folders import is_tar, named_set
from common.formats.image_tables import write_split
from common.images import HOLDOUT_FLAGS, TABLE_FLAGS, LabelOptions, PackOptions, SplitOptions
from common.images.layouts import LAYOUTS, SPLITS, Labelled, read_sets
from common.images.pixels import Preprocessing
from common.images.shards import PACK_RECORD, Packed, ShardImages, open_shards, write_packed
from common.runtime import InputError
from common.settings.unused import refuse_given

Images = Labelled | ShardImages
"""Either has a length, a `digest`, each row's `name` and `row_id`, and `read` for its bytes and its label."""
Peaks = tuple[int, int]
"""The highest value in the darkest and in the brightest of a set's 16-bit images."""
P = TypeVar("P", bound=Preprocessing)

_NO_STORE = {"store_cache": "--data is not in an object store"}
_NOTHING_TO_SCORE = "has no labelled val or test images. To score train, give that folder."


@dataclass(frozen=True)
class Corpus:
    """A run's class names and sets of images."""

    classes: list[str]
    train: Images
    scored: dict[str, Images]
    """`val`, `test`, or both."""
    multi_label: bool
    peaks: Peaks | None
    shared: dict[str, int]
    """How many images of each scored set are also trained on."""
    unused: dict[str, str]
    """The flags that do nothing with this data, and why."""
    bit_depth: int | None = None
    """Where shards leave no choice."""

    @property
    def digests(self) -> dict[str, str]:
        """Each set's digest, by which a resume notices that the data has changed."""
        return {f"the {name} set": each.digest for name, each in {"train": self.train, **self.scored}.items()}

    def balanced_weights(self) -> NDArray[np.float64]:
        """For --balance-classes. An image with several labels has the weight of its rarest."""
        if isinstance(self.train, ShardImages):
            raise InputError(
                "--balance-classes needs the images' folder, since shards have no list of labels"
            )
        labels = self.train.labels.reshape(len(self.train), -1)
        counts = np.bincount(labels[labels >= 0], minlength=len(self.classes))
        # The last entry is for the -1 that fills up a row. Images without a label form a class of their own.
        weights = np.append(1 / counts.clip(1), 0)[labels].max(1)
        return np.where(weights > 0, weights, 1 / max(1, int((weights == 0).sum())))

    def with_depth(self, card: P, given: int | None) -> P:
        """A model's card with this data's bit depth. `given` is --bit-depth."""
        if not self.peaks:  # Older shards have no record of their values.
            return card.with_depth(given) if isinstance(self.train, ShardImages) else card
        depth = choose_depth(self.peaks, given or self.bit_depth, card.bit_depth)
        # A model takes images that seem to use fewer bits only if it was trained on such.
        dark = 2**depth // 16
        return replace(card, bit_depth=depth, least_peak=0 if self.peaks[0] < dark else dark)


def load_corpus(
    data: Path | None, cache_dir: Path | None, options: SplitOptions, store_cache: float = 0
) -> Corpus:
    """Lists the images of each split, and holds some out for validation if no split is there to score.

    `data` is a folder, a table, a data set's name, or None for the demo. Of training images in an object
    store, `store_cache` GB are kept in the cache.
    """
    root = _located(data, cache_dir)
    if is_packed(root, PACK_RECORD):
        cache = (cache_folder(cache_dir), round(store_cache * 1e9)) if store_cache else None
        return _of_shards(root, options, cache)
    if "train" not in (sets := read_sets(root, cache_dir, options)):
        raise InputError(f"{root} has no train folder, table or tars. {LAYOUTS}")
    train = sets.pop("train")
    if len(classes := train.classes) < 2:
        raise InputError(f"{train.origin} has only the classes {classes}, and needs two or more. {LAYOUTS}")
    scored = {
        name: sets[name].for_model(classes, train.multi_label, options) for name in SPLITS if name in sets
    }
    peaks = peaks_of([train, *scored.values()])
    counts = np.bincount(train.labels[train.labels >= 0], minlength=len(classes))
    advice = "Is --label-column right? Are they several labels each, with a --label-separator between them?"
    warn_of_lone_labels(Counter(dict(zip(classes, counts.tolist(), strict=True))), advice)
    if twins := look_alikes(classes):
        pair = " and ".join(map(repr, min(twins.items())))
        account.note(f"classes that look alike are kept apart, such as {pair}", is_warning=True)

    unused = _NO_STORE | ({} if peaks else {"bit_depth": "there are no 16-bit images"})
    if train.origin.is_file() and not is_tar(train.origin):
        unused["class_depth"] = "the labels come from a table"
    else:
        unused |= dict.fromkeys(TABLE_FLAGS, "the labels come from no table")
    if (asked := options.asking_flag) and "val" in scored:
        raise InputError(f"{asked} makes a validation set, but {scored['val'].origin} has one already")
    strata = _strata(train.labels, counts)
    # A class's only image is never held out.
    if asked or not (scored or options.split_rule == "none" or np.bincount(strata).max() < 2):
        held = hold_out(train.ids, options, strata)
        train, scored = train.only(~held), {"val": train.only(held), **scored}
    else:
        unused |= dict.fromkeys(HOLDOUT_FLAGS, "no images are held out")
    shared = {name: count_shared([train.ids], each.ids, name, "images") for name, each in scored.items()}
    sizes = ", ".join(f"{len(images):,} {name}" for name, images in {"train": train, **scored}.items())
    some = ", ".join(classes[:3] + ["..."] * (len(classes) > 3))
    several = ", several an image" * train.multi_label
    account.note(f"{len(classes)} classes ({some}){several}, from {train.origin.name}; images: {sizes}")
    return Corpus(classes, train, dict(scored), train.multi_label, peaks, shared, unused)


def load_scored(
    data: Path, cache_dir: Path | None, options: LabelOptions, classes: list[str], multi_label: bool = False
) -> dict[str, Images]:
    """The sets on which to score a model of these classes: val and test, or else all that `data` has."""
    if not is_packed(root := _located(data, cache_dir), PACK_RECORD):
        sets = scored_sets(root, cache_dir, options)
        return {name: each.for_model(classes, multi_label, options) for name, each in sets.items()}
    packed, shards = open_shards(root, ["val", "test"], classes)
    if packed.multi_label != multi_label:
        raise InputError(f"only one of {root} and the model has several labels for an image")
    if not shards:
        raise InputError(f"{root} {_NOTHING_TO_SCORE}")
    return dict(shards)


def scored_sets(root: Path, cache_dir: Path | None, options: LabelOptions) -> dict[str, Labelled]:
    """val and test, or else as "eval" the images that name no split."""
    if not (sets := read_sets(root, cache_dir, options, ["val", "test"])):
        raise InputError(f"{root} {_NOTHING_TO_SCORE}")
    return {name: each for name, each in sets.items() if name != "train"} or {"eval": sets["train"]}


def pack(options: PackOptions) -> None:
    """`samestep pack`: writes each split as tar shards, with a record of the classes beside them."""
    corpus = load_corpus(options.data, options.cache_dir, options)
    unshrunk = {} if options.max_size else dict.fromkeys(("quality", "bit_depth"), "there is no --max-size")
    for name, reason in (corpus.unused | unshrunk).items():
        refuse_given(options, [name], reason)
    depth = corpus.bit_depth
    if options.max_size and corpus.peaks:
        depth = choose_depth(corpus.peaks, options.bit_depth or depth)
    sets = {"train": corpus.train, **corpus.scored}
    record = Packed(
        classes=corpus.classes,
        splits=list(sets),
        holdout=options.holdout,
        split_seed=options.split_seed,
        multi_label=corpus.multi_label,
        peaks=corpus.peaks,
        bit_depth=depth,
        shared=corpus.shared,
    )
    write_packed(sets, record, options)


def _located(data: Path | None, cache_dir: Path | None) -> Path:
    """The folder or table that --data stands for. A named set is downloaded on first use."""
    if data is None:
        return named_set(None, cache_dir)
    data = on_disk(data, cache_dir, write_split, "images")
    if not (isinstance(data, StorePath) or data.exists()):
        return named_set(str(data), cache_dir)
    if isinstance(data, StorePath) or data.is_dir() or table_format(data) or data.suffix == ".txt":
        return data
    raise InputError(f"--data takes a folder or a table, and {data} is neither. Unpack an archive first.")


def _of_shards(root: Path, options: SplitOptions, cache: tuple[Path, int] | None) -> Corpus:
    packed, sets = open_shards(root, SPLITS, cache=cache)
    if options.holdout not in (None, packed.holdout) or options.split_seed not in (0, packed.split_seed):
        raise InputError("shards are split when they are packed, so --holdout and --split-seed belong there")
    if options.fold:
        raise InputError("shards are split when they are packed, so --fold needs the images themselves")
    if packed.bit_depth and options.bit_depth not in (None, packed.bit_depth):
        raise InputError(f"{root} was shrunk with --bit-depth {packed.bit_depth}, so no other fits it")
    settled = (*TABLE_FLAGS, *HOLDOUT_FLAGS[1:], "labels", "class_depth", "include", "exclude")
    unused = dict.fromkeys(settled, "shards are chosen, labelled and split when they are packed")
    unused |= {} if isinstance(root, StorePath) else _NO_STORE
    for name, count in packed.shared.items():
        if count:
            account.note(f"{name}: {count} images are also trained on, which flatters its scores", True)
    facts = packed.multi_label, packed.peaks, packed.shared
    return Corpus(packed.classes, sets.pop("train"), dict(sets), *facts, unused, packed.bit_depth)


def _strata(labels: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each image's class, or the rarest of its several. Images without any form a class of their own."""
    if labels.ndim == 1:
        return labels
    places = np.append(np.argsort(counts, kind="stable").argsort(), len(counts))
    return np.asarray(places[labels].min(1))


def peaks_of(sets: Iterable[Images]) -> Peaks | None:
    """None if the sets have no 16-bit image, or are shards, whose record has their peaks."""
    indexed = (each.index.peaks[each.rows] for each in sets if isinstance(each, Labelled))
    peaks = np.concatenate([[0], *indexed])
    return (int(peaks[peaks > 0].min()), int(peaks.max())) if peaks.any() else None


def choose_depth(peaks: Peaks, given: int | None = None, known: int | None = None) -> int:
    """How many bits are in use. The files don't say, and 10 bits read as 16 look black.

    `given` is --bit-depth, and `known` the depth on which the first weights were trained.
    """
    darkest, brightest = peaks
    found = next(bits for bits in (8, 10, 12, 14, 16) if brightest < 2**bits)
    seen = f"the 16-bit images have values up to {brightest}"
    if given and brightest >= 2**given:
        raise InputError(f"{seen}, which is more than --bit-depth {given} holds. Give --bit-depth {found}.")
    if not given and known not in (None, found):
        raise InputError(
            f"{seen}, as those of {found} bits have, but the weights were trained on {known} bits."
            " Say with --bit-depth how many are in use here."
        )
    if not given and darkest < 2**found // 16:
        raise InputError(
            f"{seen}, but some only up to {darkest}. If those are just dark, give --bit-depth {found}."
            " If they use fewer bits, scale all the images to one depth."
        )
    depth = given or found
    account.note(f"{seen}, and are read with {depth} bits: white is {2**depth - 1}")
    return depth
