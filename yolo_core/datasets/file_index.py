"""The files of a dataset. Readers resolve every path in this index, so a label cannot reference any other file."""

import functools
import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from yolo_core.datasets.directory_names import SplitResolver, infer_file_split, normalize_directory_name
from yolo_core.datasets.issues import DatasetIssue, InvalidSampleError
from yolo_core.datasets.paths import (
    ALL_IMAGE_SUFFIXES,
    compute_directory_distance,
    count_shared_prefix,
    get_basename,
    get_components,
    get_parent,
    get_stem,
    group_by,
    is_within,
)
from yolo_core.errors import UserError
from yolo_core.images import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES

_VOC_MASK_DIRECTORIES = ("SegmentationClass", "SegmentationClassAug", "SegmentationObject")


@dataclass
class FileIndex:
    """A listing of one dataset.

    A `path` is an absolute path or a URI. A `reference` is a path as written in the file `referrer_path`:
    it may be relative, use backslashes, or come from another machine.
    """

    root: str
    file_sizes: dict[str, int]
    """The size in bytes of each file under `root` and `image_root`, sorted by path."""
    read_file: Callable[[str], bytes]
    image_root: str | None = None
    """If set, the only directory that is searched for images."""
    path_exists: Callable[[str], bool] = lambda path: False
    """Distinguishes an empty directory, which the listing omits, from a missing one."""

    @property
    def roots(self) -> list[str]:
        return [self.image_root, self.root] if self.image_root else [self.root]

    @functools.cached_property
    def image_paths(self) -> list[str]:
        """Includes the images of unsupported types, so that they are rejected by name."""
        return [
            path
            for path in self.list_files(*ALL_IMAGE_SUFFIXES, directory=self.image_root)
            if get_basename(get_parent(path)) not in _VOC_MASK_DIRECTORIES and path not in self._converted_image_paths
        ]

    @functools.cached_property
    def images_by_stem(self) -> dict[str, list[str]]:
        return group_by(self.image_paths, get_stem)

    @functools.cached_property
    def images_by_directory(self) -> dict[str, list[str]]:
        return group_by(self.image_paths, get_parent)

    @functools.cached_property
    def _paths_by_suffix(self) -> dict[str, list[str]]:
        return group_by(self.file_sizes, lambda path: path[path.rfind(".") :].lower())

    @functools.cached_property
    def _converted_image_paths(self) -> set[str]:
        """The images of unsupported types that have a supported copy, such as a.heic beside a.jpg."""
        unsupported_paths = self.list_files(*UNSUPPORTED_IMAGE_SUFFIXES, directory=self.image_root)
        supported_paths = self.list_files(*IMAGE_SUFFIXES, directory=self.image_root) if unsupported_paths else []
        supported_names = {(get_parent(path), get_stem(path)) for path in supported_paths}
        return {path for path in unsupported_paths if (get_parent(path), get_stem(path)) in supported_names}

    @functools.cached_property
    def _image_directory_suffixes(self) -> set[tuple[str, ...]]:
        components = [directory.split("/") for directory in self.images_by_directory]
        return {tuple(names[start:]) for names in components for start in range(len(names))}

    @functools.cached_property
    def _split_by_directory(self) -> dict[str, str | None]:
        relative_paths = {path: self.get_relative_path(path) for path in set(map(get_parent, self.file_sizes))}
        resolver = SplitResolver(relative_paths.values())
        return {path: resolver.get_split(relative_path) for path, relative_path in relative_paths.items()}

    def find_converted_images(self) -> list[DatasetIssue]:
        """Report the images that `image_paths` omits in favor of a supported copy."""
        message = "skipped in favor of the image with the same name and a supported type"
        return [DatasetIssue.from_code("unused-images", path, message) for path in sorted(self._converted_image_paths)]

    def list_files(self, *suffixes: str, directory: str | None = None) -> list[str]:
        """Return the paths with one of the lowercase `suffixes` below `directory`, which defaults to `root`."""
        prefix = f"{directory or self.root}/"
        paths = itertools.chain.from_iterable(self._paths_by_suffix.get(suffix, ()) for suffix in suffixes)
        return sorted(path for path in paths if path.startswith(prefix))

    def read_lines(self, path: str) -> list[tuple[int, str]]:
        """Return the number and text of each non-blank line of a list or class-names file."""
        try:
            return decode_lines(self.read_file(path))
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None

    def contains_path(self, path: str) -> bool:
        """Whether `path` is within a root. It need not exist."""
        return any(is_within(path, root) for root in self.roots)

    def get_relative_path(self, path: str) -> str:
        for root in self.roots:
            if is_within(path, root):
                return path[len(root) + 1 :]
        return path

    def infer_split(self, path: str) -> str | None:
        """Return the split that the directories between the root and the file `path` indicate."""
        return self.get_directory_split(get_parent(path))

    def get_directory_split(self, directory: str) -> str | None:
        """Return the split of a directory that contains a listed file."""
        return self._split_by_directory.get(directory)

    def infer_descriptor_splits(self, paths: Iterable[str]) -> dict[str, str | None]:
        """Return the split of each file that labels many images, from its name or its directories."""
        names = {path: posixpath.splitext(self.get_relative_path(path))[0] for path in paths}
        resolver = SplitResolver(names.values())
        return {path: resolver.get_split(name) or infer_file_split(get_stem(path)) for path, name in names.items()}

    def get_candidate_paths(self, reference: str, referrer_path: str) -> Iterator[str]:
        """Yield the paths that `reference` may mean: the literal one, then ever shorter suffixes under each base."""
        yield resolve_reference(reference, referrer_path)
        components = get_components(reference)
        base_directories = dict.fromkeys([get_parent(referrer_path), *self.roots])
        for start in range(len(components)):
            if ".." not in components[start:]:
                for base_directory in base_directories:
                    yield "/".join([base_directory, *components[start:]])

    def format_not_found_message(self, reference: str, referrer_path: str) -> str:
        """List the paths that were tried for `reference`."""
        candidate_paths = list(dict.fromkeys(self.get_candidate_paths(reference, referrer_path)))
        if self._is_outside_dataset(reference, referrer_path):
            return f"{reference} points outside the dataset, and was not found at {', '.join(candidate_paths[1:])}"
        return f"{reference} was not found at {', '.join(candidate_paths)}"

    def find_image(self, reference: str, referrer_path: str, split: str | None, line: int | None = None) -> str:
        """Return the path of the image that `reference` means, or raise InvalidSampleError.

        Images of that name rank by the number of trailing path components that they share with `reference`,
        then by being in `split`, then by their distance from `referrer_path`.
        """
        *directory_names, file_name = get_components(reference) or [""]
        suffix = posixpath.splitext(file_name)[1].lower()
        same_stem_images = self.images_by_stem.get(get_stem(file_name), [])

        matches = []
        for path, shared_count in self.match_directories(directory_names, same_stem_images).items():
            image_split = self.infer_split(path)
            is_in_other_split = not shared_count and split and image_split and image_split != split
            if path.lower().endswith(suffix) and not is_in_other_split:
                distance = compute_directory_distance(get_parent(path), get_parent(referrer_path))
                rank = (-shared_count, image_split != split, distance)
                matches.append((rank, path))

        if not matches:
            code = "outside-dataset" if self._is_outside_dataset(reference, referrer_path) else "missing-image"
            message = self.format_not_found_message(reference, referrer_path)
            if same_stem_images:
                message += f"; {same_stem_images[0]} is considered a different image"
            else:
                message += ", or in a subdirectory"
            raise InvalidSampleError(code, referrer_path, message, line)

        best_rank = min(matches)[0]
        best_paths = sorted(path for rank, path in matches if rank == best_rank)
        if len(best_paths) > 1:
            message = f"{reference} matches both {best_paths[0]} and {best_paths[1]}"
            raise InvalidSampleError("ambiguous-image", referrer_path, message, line)
        return best_paths[0]

    def match_directories(self, directory_names: Sequence[str], image_paths: Iterable[str]) -> dict[str, int]:
        """Return those `image_paths` that may be in a referenced directory, with their shared trailing name counts."""
        # If the referenced directory exists, a file of the same name in another directory is a different image.
        suffixes = (tuple(directory_names[start:]) for start in range(len(directory_names)))
        min_shared_count = next((len(suffix) for suffix in suffixes if suffix in self._image_directory_suffixes), 0)
        shared_counts = {}
        for path in image_paths:
            shared_count = count_shared_prefix(directory_names[::-1], get_parent(path).split("/")[::-1])
            if shared_count >= min_shared_count and not self._is_in_sibling(path, directory_names, shared_count):
                shared_counts[path] = shared_count
        return shared_counts

    def _is_in_sibling(self, image_path: str, directory_names: Sequence[str], shared_count: int) -> bool:
        """Whether the image is in `images/b` and the reference in `images/a`, which differ in more than a prefix."""
        if len(directory_names) < shared_count + 2:
            return False
        actual_names = get_parent(self.get_relative_path(image_path)).split("/")
        if (
            len(actual_names) < shared_count + 2
            or actual_names[-shared_count - 2] != directory_names[-shared_count - 2]
        ):
            return False
        actual, expected = (
            normalize_directory_name(names[-shared_count - 1]) for names in (actual_names, directory_names)
        )
        return bool(actual and expected) and actual != expected

    def _is_outside_dataset(self, reference: str, referrer_path: str) -> bool:
        return not self.contains_path(resolve_reference(reference, referrer_path))


def resolve_reference(reference: str, referrer_path: str) -> str:
    """Return the literal meaning of `reference`, relative to the directory of `referrer_path`."""
    scheme, separator, directory = get_parent(referrer_path).rpartition("://")
    path = posixpath.join(directory, reference.replace("\\", "/"))
    return scheme + separator + posixpath.normpath(path)


def decode_lines(data: bytes) -> list[tuple[int, str]]:
    """Decode UTF-8, and return the 1-based number and stripped text of each non-blank line."""
    lines = data.decode("utf-8-sig").splitlines()
    return [(number, line.strip()) for number, line in enumerate(lines, start=1) if line.strip()]
