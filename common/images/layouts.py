"""Finds the layout that --data has, and gives its images with their labels, by split."""

import hashlib
import json
import re
import shlex
from array import array
from collections.abc import Collection
from dataclasses import dataclass, replace
from fnmatch import translate
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from common.files import (
    account,
    cached,
    check_patterns,
    digest_arrays,
    digest_files,
    digest_source,
    digest_value,
    find_splits,
    row_id,
    split_in,
)
from common.files.labels import MINUS_ONE_ADVICE, in_order, listed_labels, may_mean_missing
from common.formats import image_tables, imagenet
from common.formats.image_folders import (
    ENDINGS,
    entries,
    folders_in,
    is_tar,
    plain_name,
    split_folders,
    walk,
    without_ending,
)
from common.images import LabelOptions, ReadOptions
from common.images.index import FolderIndex, Index, TarIndex, leave_out
from common.runtime import InputError, suggest

SPLITS = ("train", "val", "test")
LAYOUTS = (
    "The layout is train/CLASS/IMAGE and val/CLASS/IMAGE, or any with a metadata.csv beside the images:\n"
    "  file_name,label,split\n  photos/1.jpg,cat,train"
)
_FEW_FOLDERS = 100
Label = int | list[bool]
"""A class number, or with several labels an image, whether each class applies."""


@dataclass(frozen=True)
class Labelled:
    """One set of images, which are files below a folder or samples in another tool's tars."""

    index: Index
    rows: NDArray[np.int64]
    """Those of the index that the set has."""
    classes: list[str]
    labels: NDArray[Any]
    """Each image's class number. With several labels an image, a row of them that is filled up with -1."""
    origin: Path
    """The folder, table or tar that the labels come from."""

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, row: int) -> tuple[bytes, Label]:
        """An image's undecoded bytes, and its label."""
        label = self._mask(row) if self.multi_label else self.labels[row]
        return self.index.read(self.rows[row]), label.tolist()

    def name(self, row: int) -> str:
        return self.index.name(self.rows[row])

    def row_id(self, row: int) -> str:
        """Names alone may repeat from tar to tar."""
        return row_id(self.name(row), int(self.index.ids[self.rows[row]]))

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim > 1

    @property
    def ids(self) -> NDArray[np.uint64]:
        return self.index.ids[self.rows]

    @property
    def digest(self) -> str:
        if not self.multi_label:
            return digest_value([self.index.digest, digest_arrays([self.labels, self.rows])])
        # As `digest_arrays` of all masks, which may not fit into memory.
        masks = hashlib.sha256()
        for row in range(len(self)):
            masks.update(self._mask(row).data)
        rows = [self.rows.shape, hashlib.sha256(self.rows.tobytes()).hexdigest()]
        shape = len(self), len(self.classes)
        return digest_value([self.index.digest, digest_value([[shape, masks.hexdigest()], rows])])

    def only(self, chosen: NDArray[np.bool_]) -> Self:
        """The subset that a mask picks."""
        return replace(self, labels=self.labels[chosen], rows=self.rows[chosen])

    def for_model(self, classes: list[str], multi_label: bool, options: ReadOptions) -> Self:
        """Numbers the labels by name as a model does, so that a class which a set lacks shifts no label."""
        if self.multi_label and not multi_label:
            raise InputError(f"{self.origin} has several labels for an image, but the model gives one")
        numbers = {name: number for number, name in enumerate(classes)}
        positions = {str(number): number for number in range(len(classes))}
        # Folders named by numbers may be sorted as text, so only the numbers in a table or a tar count.
        if (
            self.origin.is_file()
            and numbers.keys().isdisjoint(self.classes)
            and positions.keys() >= {*self.classes}
        ):
            account.note(f"the labels of {self.origin.name} count the model's classes from 0")
            numbers = positions
        # -2 marks a class that the model lacks, and the last entry keeps the -1 that fills up a row.
        labels = np.array([*(numbers.get(name, -2) for name in self.classes), -1])[self.labels]
        is_unseen = (labels == -2).reshape(len(self), -1).any(1)
        if is_unseen.any():
            name = self.classes[self.labels[labels == -2][0]]
            if is_unseen.all():
                raise InputError(no_such_class(name, classes, self.origin))
            faults = [
                f"{self.name(row)} has a class that the model lacks"
                for row in np.flatnonzero(is_unseen).tolist()
            ]
            leave_out(
                faults, "an unknown class", self.origin, options, no_such_class(name, classes, self.origin)
            )
        labels = labels.reshape(len(self), -1) if multi_label else labels
        return replace(self, classes=classes, labels=labels).only(~is_unseen)

    def _mask(self, row: int) -> NDArray[np.bool_]:
        mask, numbers = np.zeros(len(self.classes), bool), self.labels[row]
        mask[numbers[numbers >= 0]] = True
        return mask


def no_such_class(name: str, classes: list[str], origin: Path) -> str:
    hint = suggest(name, classes) if len(classes) < 1000 else "See --classes."
    return f"{origin} has the class {name!r}, which the model is not trained on. {hint}"


def read_sets(
    data: Path, cache_dir: Path | None, options: LabelOptions, wanted: Collection[str] = SPLITS
) -> dict[str, Labelled]:
    """The labelled sets by split. Images that name no split are "train". Only the `wanted` need be read."""
    folders = folders_in(data) if data.is_dir() else []
    if data.is_dir():
        check_patterns(data, options)
        # Looking for tables one level down would read the names of all images.
        is_plain = len(folders) > _FEW_FOLDERS and len(folders) == len(entries(data))
        if (
            (kaggles := imagenet.kaggles_images(data))
            or options.labels == "folders"
            or (is_plain and not options.labels)
        ):
            return _of_folders(kaggles or data, cache_dir, options, wanted)
    if not options.labels and (unpacked := image_tables.unpack_parquet(data, options, cache_dir)):
        data, options = unpacked, replace(options, include=(), exclude=())
    elif data.is_file():
        data, options = data.parent, replace(options, labels=data.name)
        check_patterns(data, options)
    if options.labels:
        if not (table := next(filter(Path.is_file, (data / options.labels, Path(options.labels))), None)):
            raise InputError(f"--labels: there is no table {data / options.labels}")
        return _noted(_of_tables(data, {split_in(table.name) or "train": [table]}, cache_dir, options))
    try:
        tables = image_tables.find_tables(data, options, cache_dir)
        sets = _of_tables(data, tables, cache_dir, options) if tables else {}
    except InputError as fault:
        if unpacked or not (len(folders) > 1 or any(split_in(path.name) for path in folders)):
            raise
        raise InputError(f"{fault}\nIf the folders are the classes, give --labels folders.") from None
    if sets and (unpacked or not _repeats_the_folders(sets, data)):
        return _noted(sets)
    return _of_tars(data, cache_dir, options, wanted) or _of_folders(data, cache_dir, options, wanted)


def _of_folders(
    root: Path, cache_dir: Path | None, options: LabelOptions, wanted: Collection[str]
) -> dict[str, Labelled]:
    sets, top = {}, _unwrapped(root, options)
    for split, folder in (split_folders(top, options) or {"train": top}).items():
        if split not in wanted and folder != top:
            continue
        folder = _unwrapped(folder, options)
        above = "".join(f"{part}/" for part in folder.relative_to(root).parts)
        if folders_in(folder):
            sets[split] = _of_class_folders(folder, cache_dir, options, above)
        elif tars := [
            path for path in sorted(folder.glob("[!.]*")) if is_tar(path) and options.takes(above + path.name)
        ]:
            sets |= _tar_set(split, tars, cache_dir, options)
        elif split == "test":
            account.note(f"{folder.name} has no class folders, so it is not scored")
        else:
            sets[split] = _of_imagenets_val(FolderIndex(folder, cache_dir, options, above=above), options)
    return sets


def _unwrapped(folder: Path, options: LabelOptions) -> Path:
    """Steps into a lone folder of folders, as archives leave it: seg_train/seg_train/cat."""
    inside = folders_in(folder)
    is_wrapper = len(inside) == 1 and not options.class_depth and len(folders_in(inside[0])) > 1
    is_split = is_wrapper and split_in(inside[0].name) and not split_in(folder.name)
    return inside[0] if is_wrapper and not is_split else folder


def _of_class_folders(folder: Path, cache_dir: Path | None, options: LabelOptions, above: str) -> Labelled:
    beside = [entry.name for entry in entries(folder) if not entry.is_dir()]
    loose = [name for name in beside if name.lower().endswith(ENDINGS) and options.takes(above + name)]
    if loose and not any("/" in name and name.lower().endswith(ENDINGS) for name in walk(folder)):
        return _of_imagenets_val(FolderIndex(folder, cache_dir, options, above=above), options)
    index = FolderIndex(folder, cache_dir, options, ".*/.*", above)
    depth = options.class_depth or 1
    names, deeper = (["/".join(each.split("/")[:n]) for each in index.groups] for n in (depth, depth + 1))
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    # A README's picture is left out, but more images than a class has may be a class without its folder.
    if len(loose) * len(numbers) > len(index):
        raise InputError(f"{folder / loose[0]} is in no class's folder. {LAYOUTS}")
    with account.LeftOut(folder.name) as left_out:
        for name in beside:
            left_out.add("in no class's folder", plain_name(name), unit="file")
    if index.masks and not options.include:
        raise InputError(
            f"{folder} has pairs such as {' and '.join(index.masks)}, which may be images and their masks."
            " Choose the images with a pattern such as --include '*.jpg' or --exclude '*_mask.png', or take"
            " them all with --include '*'."
        )
    if not options.class_depth and len(set(deeper)) > len(numbers) and numbers.keys().isdisjoint(deeper):
        raise InputError(
            f"{folder}: the classes may be the {len(numbers)} folders such as {names[0]}, or the"
            f" {len(set(deeper))} such as {deeper[0]}. Say which with --class-depth 1 or --class-depth 2."
        )
    labels = np.array([numbers[name] for name in names])[index.group_ids]
    return Labelled(index, np.arange(len(index)), list(numbers), labels, folder)


def _of_imagenets_val(index: FolderIndex, options: LabelOptions) -> Labelled:
    """Labels the images of a folder without classes, which only Kaggle's table or the devkit can do."""
    if not (source := imagenet.find_val_labels(index.root)):
        raise InputError(f"{index.root / index.name(0)} is in no class's folder. {LAYOUTS}")
    synsets = imagenet.read_val_labels(source, options)
    stems = [without_ending(index.name(row)) for row in range(len(index))]
    if others := [stem for stem in stems if stem not in synsets]:
        raise InputError(f"{source} lacks {len(others)} of the images in {index.root}, such as {others[0]}")
    classes, labels = np.unique([synsets[stem] for stem in stems], return_inverse=True)
    return Labelled(index, np.arange(len(index)), classes.tolist(), labels, index.root)


def _of_tars(
    root: Path, cache_dir: Path | None, options: LabelOptions, wanted: Collection[str]
) -> dict[str, Labelled]:
    """The tars at the top, by the split in their names, unless images lie in folders beside them."""
    has_val = imagenet.find_val_labels(root) and any(root.glob(imagenet.VAL_IMAGES))
    if not any(is_tar(Path(entry.name)) for entry in entries(root)) or (
        len(folders_in(root)) > 1 and not has_val
    ):
        return {}
    splits, sets = find_splits(root, options, lambda path: path.parent == root and is_tar(path), ".*"), {}
    if has_val:  # ImageNet's archives have no folder of their own, so all may have been unpacked into one.
        index = FolderIndex(root, cache_dir, options, translate(imagenet.VAL_IMAGES))
        sets["val"] = _of_imagenets_val(index, options)
    for split in SPLITS:
        paths = sorted(path for shards in getattr(splits, split).values() for path in shards)
        if paths and (split in wanted or not (has_val or splits.val or splits.test)):
            sets |= _tar_set(split, paths, cache_dir, options)
    return sets


def _tar_set(
    split: str, paths: list[Path], cache_dir: Path | None, options: LabelOptions
) -> dict[str, Labelled]:
    index = TarIndex(paths, cache_dir, options)
    if not (classes := in_order(filter(None, index.groups))):
        if split != "test":
            raise InputError(
                f"{paths[0]} has no label in a .cls file, or under `label` in a .json. {LAYOUTS}"
            )
        account.note(f"{paths[0].name} has no labels, so it is not scored")
        return {}
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.array([*(numbers.get(name, -2) for name in index.groups), -1])[index.group_ids]
    unlabelled = [
        f"{index.name(row)} in {paths[0].parent} has no label"
        for row in np.flatnonzero(labels == -2).tolist()
    ]
    leave_out(unlabelled, "the label is missing", paths[0], options)
    rows = np.flatnonzero(labels >= 0)
    # A class's tar is in no order, and should give the run that its unpacked folder gives.
    if all(re.match(r"n\d{8}\.", path.name) for path in paths):
        rows = np.array(sorted(rows.tolist(), key=index.name))
    return {split: Labelled(index, rows, classes, labels[rows], paths[0])}


def _of_tables(
    root: Path, tables: dict[str, list[Path]], cache_dir: Path | None, options: LabelOptions
) -> dict[str, Labelled]:
    """Each split's rows, in the tables' order."""
    index, paths = FolderIndex(root, cache_dir, options), [path for each in tables.values() for path in each]
    names = [[path.name, split_in(path.parent.name)] for path in paths]
    flags = [options.reading_key(), options.label_separator, options.minus_one, options.skip_bad_images]
    key = [digest_source(__name__), index.digest, digest_files(paths), names, flags]
    folder = cached(cache_dir, "labels", key, lambda empty: _match(empty, index, root, tables, options))
    kinds: list[list[str]] = json.loads((folder / "kinds.json").read_bytes())
    width, sets = max([1, *map(len, kinds)]), {}
    for split in (split for split in SPLITS if (folder / f"{split}.npy").exists()):
        rows, own = np.load(folder / f"{split}.npy").reshape(-1, 2).T
        classes = in_order(name for kind in np.unique(own) for name in kinds[kind])
        numbers = {name: number for number, name in enumerate(classes)}
        table = np.array(
            [[numbers.get(name, -1) for name in kind] + [-1] * (width - len(kind)) for kind in kinds]
        )
        labels = table[own, 0] if all(len(kind) == 1 for kind in kinds) else table[own]
        sets[split] = Labelled(index, rows, classes, labels, tables.get(split, paths)[0])
    return sets


def _match(
    folder: Path, index: Index, root: Path, tables: dict[str, list[Path]], options: LabelOptions
) -> None:
    """Stores for each split its rows of the index, and their kinds. A kind is a distinct set of labels."""
    names = [index.name(row) for row in range(len(index))]
    files, missing, kind_of = image_tables.FileNames(names), [], np.full(len(index), -1)
    kinds: dict[tuple[str, ...], int] = {}
    sets: dict[str, array[int]] = {}
    with account.LeftOut(root.name) as left_out:
        for own_split, paths in tables.items():
            table = image_tables.open_labels(paths, options, needs_labels=own_split != "test")
            for row, file, labels, split in image_tables.labelled_files(table, root, options.label_separator):
                if len(found := files.rows_for(file, split or "train")) > 1:
                    choices = " or ".join(names[each] for each in found[:2])
                    raise InputError(f"{row.where}: {file} may be {choices}. Give its folder and its ending.")
                if not found:
                    if options.takes(file):
                        missing.append(f"{row.where}: there is no image {file!r}, or it is damaged")
                    else:
                        left_out.add("its image is left out by --include or --exclude", file)
                    continue
                split = split or split_in(names[found[0]].rpartition("/")[0].partition("/")[0]) or "train"
                if labels is None:
                    if split != "test":
                        table.reject(row, "the label is missing, or is not 0 or 1 where those are expected")
                    continue
                if labels == ["-1"] and options.minus_one == "missing":
                    left_out.add("its label is -1", file)
                    continue
                kind = kinds.setdefault(tuple(sorted(set(labels))), len(kinds))
                if kind_of[found[0]] not in (-1, kind):
                    raise InputError(f"{row.where}: {file} has another label above. Write several as a|b.")
                kind_of[found[0]] = kind
                sets.setdefault(split, array("q")).extend((found[0], kind))
        if not options.label_separator and all(len(kind) == 1 for kind in kinds):
            _refuse_lists({name for (name,) in kinds}, table.columns.names.get("label", []), root)
        if options.minus_one == "ask" and may_mean_missing(chain.from_iterable(kinds)):
            raise InputError(f"{root}: the table's label -1 {MINUS_ONE_ADVICE}")
        leave_out(missing, "the image is missing", root, options, "See also --file-column.")
    for split, pairs in sets.items():
        np.save(folder / f"{split}.npy", np.array(pairs))
    (folder / "kinds.json").write_text(json.dumps(list(kinds)))


def _refuse_lists(classes: set[str], columns: list[str], root: Path) -> None:
    """A class may be a list if a part of it is a class too, or if it has spaces in a column of `tags`."""
    for name in classes:
        has_parts = (parts := listed_labels(name, ",;"))[1:] and not classes.isdisjoint(parts)
        if has_parts or (" " in name and columns == ["tags"]):
            raise InputError(
                f"{root}: the label {name!r} may be a list. Say what stands between its items, as in"
                " --label-separator ',' or ' ', or that nothing does, with --label-separator none."
            )


def _noted(sets: dict[str, Labelled]) -> dict[str, Labelled]:
    """Adds the images that are in no table's set to the account."""
    for first in list(sets.values())[:1]:
        others = np.setdiff1d(
            np.arange(len(first.index)), np.concatenate([each.rows for each in sets.values()])
        )
        with account.LeftOut(first.origin.name) as left_out:
            if len(others):
                left_out.add("no label", first.index.name(others[0]), len(others), "image", warn=True)
    return sets


def _repeats_the_folders(sets: dict[str, Labelled], root: Path) -> bool:
    """Whether a table sorts all images just as their folders do. The folders then name the classes.

    A table that gives one folder several labels shows that the folders are no classes. Between those two
    cases either may be meant, so this asks.
    """
    first = next(iter(sets.values()))
    if first.multi_label or len(first.classes) < 2:
        return False
    groups = first.index.groups
    placed = {
        (groups[group], split, images.classes[label])
        for split, images in sets.items()
        for group, label in np.unique(
            np.stack([images.index.group_ids[images.rows], images.labels]), axis=1
        ).T
    }
    if len({(folder, label) for folder, _, label in placed}) > len({folder for folder, _, _ in placed}):
        return False
    pairs, are_splits_alike = set(), True
    for folder, split, label in placed:
        top, _, below = folder.partition("/")
        own_split = split_in(top) if below else None
        pairs.add(((below if own_split else folder).partition("/")[0], label))
        are_splits_alike &= split == (own_split or "train")
    folders, labels = (set(side) for side in zip(*pairs, strict=True))
    if len(folders) < len(pairs):
        return False
    rows = np.concatenate([images.rows for images in sets.values()])
    is_whole = np.isin(first.index.group_ids, first.index.group_ids[rows]).sum() == len(rows)
    if len(labels) < len(folders) or not (are_splits_alike and is_whole):
        table = shlex.quote(first.origin.name)
        raise InputError(
            f"{root} has both folders that may be classes and a table of labels, and they differ. Choose with"
            f" --labels folders or --labels {table}."
        )
    account.note(f"{first.origin.name} sorts the images as their folders do, so those name the classes")
    return True
